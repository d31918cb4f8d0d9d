"""What `modelyard demo` does, step by step."""

import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx

from modelyard import examples
from modelyard.control import actions, intake
from modelyard.control.retirement import review
from modelyard.core.documents import Document
from modelyard.core.errors import ModelyardError
from modelyard.registry.keys import Keys, Role
from modelyard.registry.records import SERVING, Status
from orchestration.cli.feedback import leaderboard
from orchestration.cli.inspect import print_reply
from orchestration.cli.installation import bring_up
from orchestration.cli.output import console, say
from orchestration.cli.watch import follow_to_end
from orchestration.connection.local import Local
from orchestration.connection.opening import open_yard

_NAME = _ARENA = "demo"
_QUESTION = "Who are you?"
_VOTER_QUESTIONS = ("Who are you?", "What is your name?", "Introduce yourself.", "Who am I talking to?")
_MAX_BATTLES = 120
_RETIREMENT_TIMEOUT_SECONDS = 180


class Demo:
    def __init__(self, base_model: str) -> None:
        self._yard = open_yard()
        self._service = Local(self._yard)
        self._began = time.monotonic()
        self._spec = {
            "name": _NAME,
            "base_model": base_model,
            "arena": _ARENA,
            "grace_seconds": 0,
            "generation": {"max_output_tokens": 48},
            # On a laptop's few cores, scoring would slow the demo down.
            "profile": {"enabled": False},
            "safety": {"enabled": False},
        }

    def run(self) -> None:
        for earlier in self._yard.submissions.find(*SERVING, name=_NAME, arena=_ARENA):
            actions.teardown(self._yard, earlier.id, "demo", "a new demo replaces it")
        self._heading("1. Deploy the base model as it is")
        base = self._deploy({})
        self._heading("2. Fine-tune it on 60 short chats about a made-up lighthouse, and deploy that")
        tuned = self._deploy({"dataset": "chats.jsonl"})
        self._heading(f"3. Ask both: {_QUESTION}")
        for label, id in (("before", base), ("after", tuned)):
            print(f"{label} ({id}): ", end="", flush=True)
            question = {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0}
            print_reply(self._service.chat_target(id), question)
        self._heading(
            "4. Let them compete. These votes are simulated: a script prefers the reply that says 'Pebble'"
        )
        services = bring_up(self._yard)
        with self._gateway(str(services.address("gateway"))) as gateway:
            self._hold_battles(gateway, base)
        self._heading("5. The sensors retire the loser")
        self._watch_retirement(base)
        leaderboard(arena=_ARENA)
        self._heading("6. Give the winner a rival for you to judge: the same weights, sampled more freely")
        self._deploy({"from": tuned, "generation": {"temperature": 1.3}})
        self._heading(f"Done in {time.monotonic() - self._began:.0f} s. These are still running:")
        say(f"  the Dagster UI         {services.address('ui')}")
        say(f"  a battle to vote on    {services.address('gateway')}/#battle/{_ARENA}")
        say(f'  the fine-tuned model   {_command()} chat {tuned} "When are you open?"')
        say(f"Stop them all with: {_command()} down")

    def _deploy(self, fields: dict[str, Any]) -> str:
        document, folder = Document(self._spec | fields, "the demo's spec"), Path(examples.__file__).parent
        created = intake.submit(self._yard, document, "demo", folder=folder, launcher="command")
        follow_to_end(self._service, self._service.launch(created))
        submission = self._yard.submissions.get(created[0].id)
        if submission.status is not Status.DEPLOYED:
            raise ModelyardError(f"{submission.id} is {submission.status}: {submission.reason}")
        return submission.id

    @contextmanager
    def _gateway(self, url: str) -> Iterator[httpx.Client]:
        """A client for the gateway. If the home has any keys, every caller needs one, so this makes a temporary key."""
        keys, name = Keys(self._yard.database), f"demo-{uuid.uuid4().hex[:8]}"
        headers = {"Authorization": f"Bearer {keys.create(name, Role.CHAT)}"} if keys.all() else {}
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
                yield client
        finally:
            if headers:
                keys.revoke(name)

    def _hold_battles(self, gateway: httpx.Client, loser: str) -> None:
        for number, question in enumerate(islice(cycle(_VOTER_QUESTIONS), _MAX_BATTLES), start=1):
            request = {"arena": _ARENA, "messages": [{"role": "user", "content": question}], "max_tokens": 12}
            response = gateway.post("/api/v1/battles", json=request)
            if self._yard.submissions.get(loser).status is not Status.DEPLOYED:
                return
            battle = response.raise_for_status().json()
            a, b = ("Pebble" in battle[side]["content"] for side in "ab")
            vote = {"winner": "tie" if a == b else "a" if a else "b", "voter": f"simulated-{number}"}
            gateway.post(f"/api/v1/battles/{battle['id']}/vote", json=vote).raise_for_status()
            if any(verdict.submission.id == loser for verdict in review(self._yard)):
                say(f"After {number} votes the sequential test has seen enough.")
                return

    def _watch_retirement(self, id: str) -> None:
        deadline, shown = time.monotonic() + _RETIREMENT_TIMEOUT_SECONDS, Status.DEPLOYED
        while shown is not Status.TORNDOWN:
            if time.monotonic() > deadline:
                raise ModelyardError(
                    f"{id} is still {shown}. Do the settings turn retirement off? `modelyard down` stops the demo."
                )
            if (submission := self._yard.submissions.get(id)).status is not shown:
                say(
                    f"{id} is {submission.status}"
                    + (f": {submission.reason}" if shown is Status.DEPLOYED else ".")
                )
                shown = submission.status
            time.sleep(0.3)

    def _heading(self, text: str) -> None:
        console().print(f"\n{text}", style="bold", soft_wrap=True)


def _command() -> str:
    """The command that the user should type. `make demo` runs from a virtual environment that is not on their PATH."""
    return "modelyard" if shutil.which("modelyard") else os.path.relpath(sys.argv[0])
