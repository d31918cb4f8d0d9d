"""An installation behind a gateway. Its daemon does the work."""

import inspect
import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
from pydantic import ValidationError

from modelyard.control.operations import OPERATIONS, Json, Operations
from modelyard.core.documents import Document, dotted_fields, with_fields
from modelyard.core.errors import ConflictError, InputError, ModelyardError, NotFoundError
from modelyard.core.redaction import holds_secret
from modelyard.core.reporting import Reporter
from modelyard.core.trust import Trust
from modelyard.installation.addresses import Content, addresses_in, as_list, is_local, resolve_paths
from modelyard.installation.snapshots import model_files_in
from modelyard.installation.spec import Sweep
from modelyard.registry.records import Until
from modelyard.serving.client import Model, OwnServer
from modelyard.sources.datasets import data_files
from orchestration.connection.opening import KEY_VARIABLE, URL_VARIABLE, actor
from orchestration.connection.service import Service

_ERRORS = {400: InputError, 404: NotFoundError, 409: ConflictError, 413: InputError}


class Remote(Service):
    def __init__(self, url: str, key: str | None) -> None:
        if not url.startswith(("http://", "https://")) or holds_secret(url):
            raise InputError(
                f"{URL_VARIABLE} must be a gateway's address, such as http://host:8800, with no key in it."
            )
        if key and not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} is no key. `modelyard keys create`, on the server, makes one.")
        self.place, self._key = url.rstrip("/").removesuffix("/v1"), key
        timeout = httpx.Timeout(None, connect=10)  # a measurement answers when it is done
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # The environment's proxy and certificates are for the outside world, not for a gateway nearby.
        self._http = httpx.Client(headers=headers, timeout=timeout, trust_env=url.startswith("https://"))
        for name in OPERATIONS:
            setattr(self, name, self._operation(name))

    def submit(
        self, document: Document, folder: Path, overrides: Mapping[str, Any], until: Until, wait: bool
    ) -> list[str]:
        def uploaded(fields: Mapping[str, Any]) -> dict[str, Any]:
            return self._with_uploads(with_fields({}, fields), folder, document.origin)

        own = {name: value for name, value in document.data.items() if name not in overrides}
        data = self._with_uploads(own, folder, document.origin)
        with suppress(ValidationError):  # no sweep, or one whose mistake the gateway will name
            sweep = Sweep.model_validate(data.get("sweep"))
            grid = {
                field: [dotted_fields(uploaded({field: value})).get(field, value) for value in values]
                for field, values in sweep.grid.items()
            }
            data["sweep"] = {"grid": grid, "deploy_best": sweep.deploy_best}
        body = {
            "data": data,
            "origin": document.origin,
            "lines": list(document.lines.items()),
            "until": until,
        }
        return list(self._call("submit", body | {"overrides": dotted_fields(uploaded(overrides))}))

    def reopen(self, action: str, id: str, reason: str, wait: bool) -> None:
        self._call("act", {"action": action, "id": id, "reason": reason})

    def interrupt(self, ids: list[str]) -> None:
        for id in ids:
            with suppress(ConflictError):
                self.act("cancel", id, f"interrupted by {actor()}")

    def upload(self, file: Path) -> str:
        return self._send_files("datasets", "file", {file.name: file})

    def chat_target(self, name: str) -> Model:
        return OwnServer(name, self.place, self._key)

    def evaluate_again(self, id: str) -> None:
        self.ask_for_evaluation(id)
        while self.is_evaluating(id):
            time.sleep(1)

    def measure(self, model: str, prompts: Path | None, against: str | None, reporter: Reporter) -> Json:
        return dict(
            self._call(
                "measure", {"model": model, "prompts": prompts and self.upload(prompts), "against": against}
            )
        )

    def close(self) -> None:
        self._http.close()

    def _with_uploads(self, data: dict[str, Any], folder: Path, origin: str) -> dict[str, Any]:
        """The spec with each of this machine's files uploaded, and named by its address there."""
        data = resolve_paths(data, folder, origin)
        values, changes = dotted_fields(data), dict[str, Any]()
        for field, content, address in addresses_in(data):
            if is_local(address):
                given = as_list(changes.get(field, values[field]))
                found = [
                    new
                    for old in given
                    for new in (self._upload_all(Path(old), content) if old == address else [old])
                ]
                changes[field] = found if len(found) > 1 or isinstance(values[field], list) else found[0]
        return with_fields(data, changes)

    def _upload_all(self, path: Path, content: Content) -> list[str]:
        if content == "data":
            return list(map(self.upload, data_files(path)))
        # The gateway's settings decide what is trusted.
        files = model_files_in(path, Trust(allow_pickle=True, allow_remote_code=True))
        return [self._send_files("datasets/models", "files", files)]

    def _send_files(self, route: str, field: str, files: Mapping[str, Path]) -> str:
        with ExitStack() as stack:
            try:
                opened = [
                    (field, (name, stack.enter_context(path.open("rb")))) for name, path in files.items()
                ]
            except OSError as error:
                raise InputError(
                    f"{error.filename} cannot be read ({error.strerror}). Check the path."
                ) from None
            return str(self._post(route, files=opened)["address"])

    def _operation(self, name: str) -> Callable[..., Any]:
        def call(*arguments: object, **named: object) -> Any:
            bound = inspect.signature(getattr(Operations, name)).bind(self, *arguments, **named).arguments
            return self._call(name, {name: value for name, value in bound.items() if name != "self"})

        return call

    def _call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        return self._post(f"operations/{name}", content=json.dumps(arguments, default=str))

    def _post(self, route: str, **body: Any) -> Any:
        try:
            response = self._http.post(f"{self.place}/api/v1/{route}", **body)
            if response.is_success:
                return response.json()
            message = response.json()["error"]["message"]
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ModelyardError(
                f"The gateway at {self.place} does not answer ({error}). Check {URL_VARIABLE}."
            ) from None
        except (ValueError, LookupError, TypeError):
            raise ModelyardError(f"{self.place} is no modelyard gateway. Check {URL_VARIABLE}.") from None
        if response.status_code in (401, 403):
            raise InputError(f"{message.partition(' Send ')[0]} Put an admin's key in {KEY_VARIABLE}.")
        raise _ERRORS.get(response.status_code, ModelyardError)(message)
