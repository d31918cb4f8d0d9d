"""The Python API, which does what the command line does, on a home or through a gateway.

Only the names in `__all__` are public.
"""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from modelyard.control.export_formats import ExportFormat
from modelyard.control.tables import is_table, write_table
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.home import Home
from modelyard.core.reporting import SILENT
from modelyard.registry.records import Alias, Status, Until
from orchestration.connection.choosing import Connection, connect, gateway_url, require_local
from orchestration.connection.opening import open_yard

if TYPE_CHECKING:
    from modelyard.arena.leaderboard import Row
    from modelyard.control.feedback import FoundRequest
    from modelyard.control.report import Report
    from modelyard.control.service import Action
    from modelyard.control.views import FullStatusView
    from modelyard.registry.request_log import Outcome

__all__ = ["Alias", "Client", "Comparison", "InputError", "ModelyardError", "Status", "Submission"]

_Path = str | os.PathLike[str]
_Spec = _Path | Mapping[str, Any]
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Submission:
    """One version of a model, as it was when this object was fetched."""

    id: str
    name: str
    version: int
    status: Status
    reason: str
    url: str | None
    """Its OpenAI-compatible endpoint, while one runs."""
    arena: str | None
    pinned: bool
    figures: dict[str, Any]
    """The headline numbers of the stages that have run, such as `held_out_loss` and `safety`."""


@dataclass(frozen=True)
class Comparison:
    """Submissions side by side. Each list has one value for each of `ids`."""

    ids: list[str]
    settings: dict[str, list[Any]]
    """The fields of their specs that differ."""
    figures: dict[str, list[Any]]


class Client:
    """The submissions of a home, or of the gateway at MODELYARD_URL. A client holds nothing open between calls."""

    def __init__(self, home: _Path | None = None) -> None:
        self._home = Home.at(home) if home is not None else None if gateway_url() else Home.default()

    def submit(self, spec: _Spec, *, until: Until = "endpoint", wait: bool = True) -> Submission:
        """Submit a spec, as a YAML file or as its fields. Raises if it fails; Ctrl-C cancels it.

        Among the fields, `dataset` may be a pandas DataFrame or a list of dicts.
        """
        return _succeeded(self._submit(spec, until, wait, is_sweep=False)[0])

    def sweep(self, spec: _Spec, *, wait: bool = True) -> list[Submission]:
        """Submit a spec that has a `sweep`. A member that fails raises no error, so check their statuses."""
        return self._submit(spec, "endpoint", wait, is_sweep=True)

    def wait(self, id: str, timeout: float | None = None) -> Submission:
        """Wait while a submission is pending, and raise if it fails. A timeout or Ctrl-C leaves it running."""
        began = time.monotonic()
        with self._connected() as service:
            while service.activity(id).building:
                if timeout is not None and time.monotonic() - began >= timeout:
                    if service.status(id)["status"] != Status.PENDING:
                        break
                    raise TimeoutError(f"{id} is still pending after {timeout:g} s.")
                time.sleep(_POLL_SECONDS)
            return _succeeded(_snapshot(service.status(id)))

    def status(self, id: str) -> Submission:
        with self._connected() as service:
            return _snapshot(service.status(id))

    def submissions(self, name: str | None = None) -> list[Submission]:
        """All submissions, or the versions of one name, oldest first."""
        with self._connected() as service:
            return [
                _snapshot(service.status(each["id"])) for each in service.submissions(name, timings=False)
            ]

    def logs(self, id: str, *, follow: bool = False) -> Iterator[str]:
        """A submission's log. With `follow`, lines keep coming while it is being built or scored."""
        from orchestration.logs import read_log

        with self._connected() as service:
            yield from read_log(service, id, follow=follow)

    def chat(self, model: str, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> str:
        """One reply from a submission, an alias or an arena. `options` are OpenAI's, such as `temperature`."""
        from modelyard.control.conversation import stream_reply

        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        if options.get("n", 1) != 1:
            raise InputError("chat returns one reply. For `n` replies, point an OpenAI client at the url.")
        with self._connected() as service:
            target = service.chat_target(model)
        return "".join(stream_reply(target, options | {"messages": turns}))

    def cancel(self, id: str, reason: str = "") -> Submission:
        """Abandon a pending submission, and end its worker."""
        return self._act("cancel", id, reason)

    def stop(self, id: str, reason: str = "") -> Submission:
        """End training after its current step, and go on with those weights. `wait` waits for the rest."""
        return self._act("stop", id, reason)

    def retry(self, id: str, reason: str = "", *, wait: bool = True) -> Submission:
        """Try a failed or cancelled submission again, from where it stopped."""
        return self._reopen("retry", id, reason, wait)

    def redeploy(self, id: str, reason: str = "", *, wait: bool = True) -> Submission:
        """Deploy a trained or retired model, rebuilding only what is missing."""
        return self._reopen("redeploy", id, reason, wait)

    def deactivate(self, id: str, reason: str = "") -> Submission:
        """Take a model out of its arena. Its endpoint runs until it is torn down."""
        return self._act("deactivate", id, reason)

    def teardown(self, id: str, reason: str = "") -> Submission:
        """Free a model's endpoint and checkpoint."""
        return self._act("teardown", id, reason)

    def pin(self, id: str, reason: str = "") -> Submission:
        """Keep the sensors from retiring a model."""
        return self._act("pin", id, reason)

    def unpin(self, id: str, reason: str = "") -> Submission:
        """Let the sensors retire a model again."""
        return self._act("unpin", id, reason)

    def promote(
        self,
        id: str,
        reason: str = "",
        *,
        canary: float | None = None,
        shadow: bool = False,
        cascade: float | None = None,
    ) -> Alias:
        """Point the alias, which is the spec's name, at this version.

        A canary first gets that percentage of its requests. A shadow only gets a copy of each. `cascade` is a minimum
        agreement, and starts a shadow that takes over the share on which it can prove that.
        """
        with self._connected() as service:
            return service.promote(id, reason, canary, shadow, cascade)

    def rollback(self, name: str, reason: str = "") -> Alias:
        """End an alias's canary or shadow, or else take it one version further back."""
        with self._connected() as service:
            return service.rollback(name, reason)

    def unpromote(self, name: str) -> None:
        """Remove an alias, so that its model can be retired."""
        with self._connected() as service:
            service.unpromote(name)

    def aliases(self) -> list[Alias]:
        with self._connected() as service:
            return service.aliases()

    def report(self, name: str) -> "Report":
        """How an alias's takeover, canary or latest shadow is doing, and what it saves."""
        with self._connected() as service:
            return service.report(name)

    def evaluation(
        self,
        id: str,
        *,
        again: bool = False,
        prompts: _Path | None = None,
        against: str | None = None,
        system: str | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """The report that `modelyard evaluation --json` prints. The arguments match that command's flags."""
        with self._connected() as service:
            if prompts or against:
                return service.measure_file(
                    id,
                    Path(prompts) if prompts else None,
                    against,
                    SILENT,
                    system=system,
                    tools=tools or [],
                    again=again,
                )
            if again:
                service.evaluate_and_wait(id)
            return service.evaluation(id)

    def requests(
        self,
        model: str | None = None,
        *,
        since: str | None = None,
        thumb: Literal["up", "down"] | None = None,
        proposed: bool = False,
        before: str | None = None,
        search: str | None = None,
        outcome: "Outcome | None" = None,
        disagreed: bool = False,
        limit: int | None = None,
    ) -> "list[FoundRequest]":
        """What `modelyard requests --json` prints."""
        from modelyard.control.service import ALL

        with self._connected() as service:
            return service.requests(
                model, since, thumb, limit or ALL, proposed, before, search, outcome, disagreed
            )

    def correct(self, reply_id: str, text: str) -> None:
        """Store the reply that should have been given."""
        with self._connected() as service:
            service.correct(reply_id, text)

    def correct_file(self, file: _Path) -> dict[str, int]:
        """Store all of a file's corrections or none, as `modelyard correct --file` does, and count them."""
        from modelyard.control.feedback import read_sheet

        with self._connected() as service:
            return service.correct_all(read_sheet(Path(file)), str(file)).model_dump()

    def suspects(self, id: str, limit: int = 100) -> list[dict[str, Any]]:
        """The rows of a submission's dataset whose replies are likeliest to be wrong."""
        with self._connected() as service:
            return [each.model_dump() for each in service.suspects(id, limit)]

    def withdraw_correction(self, reply_id: str) -> None:
        with self._connected() as service:
            service.withdraw_correction(reply_id)

    def accept_correction(self, reply_id: str) -> None:
        """Accept a correction that someone other than an admin proposed with a thumb."""
        with self._connected() as service:
            service.review_proposal(reply_id, "accept")

    def reject_correction(self, reply_id: str) -> None:
        with self._connected() as service:
            service.review_proposal(reply_id, "reject")

    def compare(self, *ids: str) -> Comparison:
        with self._connected() as service:
            found = service.compare(list(ids))
        return Comparison(found["ids"], found["settings"], found["figures"])

    def leaderboard(self, arena: str | None = None, *, model_labelled: bool = False) -> "list[Row]":
        """The ranked models, best first, with the fields of `modelyard leaderboard --json`."""
        with self._connected() as service:
            return service.leaderboard(arena, "model" if model_labelled else "people")

    def export(self, id: str, folder: _Path, format: ExportFormat = "merged") -> Path:
        """Write the model and its card into a new or empty folder, which is returned."""
        from modelyard.control.export import export

        if self._home is None:
            require_local("`export`")
        yard = open_yard(self._home)
        with closing(yard.database):
            export(yard, id, Path(folder), format)
        return Path(folder)

    def _connected(self) -> "closing[Connection]":
        return closing(connect(self._home))

    def _submit(self, spec: _Spec, until: Until, wait: bool, *, is_sweep: bool) -> list[Submission]:
        from pydantic import TypeAdapter

        from modelyard.core.documents import Document, read_document

        if until not in ("adapter", "endpoint"):
            raise InputError(f"until: {until!r} is not allowed. Choose from: adapter, endpoint.")
        if isinstance(spec, Mapping):
            given = dict(spec)
            if is_table(given.get("dataset")):
                given["dataset"] = self._upload(given["dataset"])
            try:
                data = TypeAdapter(dict).dump_python(given, mode="json")
            except ValueError as error:
                raise InputError(f"the spec: {error}. Give text, numbers, paths, lists and dicts.") from None
            document, folder = Document(data, "the spec"), Path.cwd()
        else:
            document, folder = read_document(Path(spec)), Path(spec).absolute().parent
        if bool(document.data.get("sweep")) != is_sweep:
            fix = "no `sweep`. Give it to submit()" if is_sweep else "a `sweep`. Give it to sweep()"
            raise InputError(f"{document.origin}: has {fix}.")
        with self._connected() as service:
            return _await(service, service.submit(document, folder, {}, until, wait), wait)

    def _upload(self, table: Any) -> str:
        """Store rows that are in memory, and return the address by which a spec names them."""
        with self._connected() as service, tempfile.TemporaryDirectory() as folder:
            return service.upload(write_table(table, Path(folder)))

    def _act(self, action: "Action", id: str, reason: str) -> Submission:
        with self._connected() as service:
            return _snapshot(service.act(id, action, reason))

    def _reopen(self, action: "Action", id: str, reason: str, wait: bool) -> Submission:
        with self._connected() as service:
            service.reopen(id, action, reason, wait)
            return _succeeded(_await(service, [id], wait)[0])


def _await(service: Connection, ids: list[str], wait: bool) -> list[Submission]:
    from modelyard.control.service import ALL

    try:
        while wait and not service.progress(ids, after=ALL).ended:
            time.sleep(_POLL_SECONDS)
    except KeyboardInterrupt:
        service.interrupt(ids)
        raise
    return [_snapshot(service.status(id)) for id in ids]


def _snapshot(view: "FullStatusView") -> Submission:
    values: dict[str, Any] = {**view, "status": Status(view["status"])}
    return Submission(**{field.name: values[field.name] for field in fields(Submission)})


def _succeeded(submission: Submission) -> Submission:
    if submission.status in (Status.FAILED, Status.CANCELLED):
        raise ModelyardError(f"{submission.id} is {submission.status}: {submission.reason}")
    return submission
