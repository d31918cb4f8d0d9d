"""Follows a team of workers, one on each machine, that train one model together.

The first worker, of rank 0, speaks for the team: only its messages are relayed, and only its output is kept. If any
worker fails, the whole team has failed.
"""

import json
import math
import time
from collections.abc import Callable, Sequence

from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.worker_protocol import (
    ERRORS,
    NODE_ADDRESS_VARIABLE,
    NODE_RANK_VARIABLE,
    PIPES_MESSAGE,
    RENDEZVOUS_VARIABLE,
    Outcome,
)

# One failure soon makes the other workers fail too, and the real cause may be the last to arrive.
_GATHERING_SECONDS = 5


def member_environment(rank: int, address: str, first_address: str, port: int) -> dict[str, str]:
    """The variables that tell a worker its rank, the address to listen on, and where to find the first worker."""
    host = f"[{first_address}]" if ":" in first_address else first_address
    return {
        NODE_RANK_VARIABLE: str(rank),
        NODE_ADDRESS_VARIABLE: address,
        RENDEZVOUS_VARIABLE: f"{host}:{port}",
    }


class Team:
    """What is known of each worker so far. A team of one relays everything, and leaves failures to its caller."""

    def __init__(self, names: Sequence[str]) -> None:
        """`names` are what messages call the machines, in the order of their ranks."""
        self._names = names
        self._succeeded: set[int] = set()
        self._failures: dict[int, ModelyardError] = {}
        self._first_has_ended = False
        self._deadline = math.inf

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def hear(self, rank: int, line: str) -> bool:
        """Take note of a line from a worker, and return whether to relay it."""
        if len(self._names) > 1 and line.startswith(PIPES_MESSAGE):
            match json.loads(line):
                case {"params": {"payload": {"outcome": fields}}}:
                    outcome = Outcome.model_validate(fields)
                    if outcome.fault:
                        self._fail(rank, ERRORS[outcome.fault](outcome.message))
                        return False
                    self._succeeded.add(rank)
        return rank == 0

    def note_end(self, rank: int, explain: Callable[[], str]) -> None:
        """Take note that a worker has ended. If it left no outcome, `explain` is asked what became of it."""
        self._first_has_ended |= rank == 0
        if len(self._names) > 1 and rank not in self._succeeded and rank not in self._failures:
            self._fail(rank, TransientError(explain()))

    def is_over(self) -> bool:
        """Whether the work has ended. If it failed, raise one error that gives each machine's cause."""
        if 0 in self._succeeded or not self._failures:
            return self._first_has_ended
        if (
            len(self._succeeded) + len(self._failures) < len(self._names)
            and time.monotonic() < self._deadline
        ):
            return False
        # Another try is worth it only if every cause may pass.
        order = [InputError, ModelyardError, TransientError]
        failures = sorted(self._failures.items(), key=lambda failure: order.index(type(failure[1])))
        places: dict[str, list[str]] = {}
        for rank, error in failures:
            places.setdefault(str(error), []).append(self._names[rank])
        raise type(failures[0][1])(
            "\n".join(f"On {', '.join(names)}: {cause}" for cause, names in places.items())
        )

    def _fail(self, rank: int, error: ModelyardError) -> None:
        self._failures[rank] = error
        self._deadline = min(self._deadline, time.monotonic() + _GATHERING_SECONDS)
