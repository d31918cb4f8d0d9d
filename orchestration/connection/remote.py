"""An installation behind a gateway, reached through its REST API. Its daemon does the work."""

import inspect
import json
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter, ValidationError

from modelyard.control.service import MEASURE_LOG, ROUTES, Action, Json, Route, Service
from modelyard.core.documents import Document, dotted_fields, with_fields
from modelyard.core.errors import ConflictError, InputError, ModelyardError, NotFoundError
from modelyard.core.redaction import holds_secret
from modelyard.core.reporting import Reporter, every
from modelyard.core.schema import Trust
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.picture_files import zipped_pictures
from modelyard.evaluation.reports import Suspect
from modelyard.installation.addresses import (
    Content,
    addresses_in,
    as_list,
    is_local,
    picture_columns,
    resolve_paths,
)
from modelyard.installation.snapshots import model_files_in
from modelyard.installation.spec import Sweep
from modelyard.registry.records import LogLine, Until
from modelyard.serving.client import Model, OwnServer
from modelyard.store.sources.datasets import data_files
from orchestration.connection.opening import KEY_VARIABLE, URL_VARIABLE

_ERRORS = {400: InputError, 404: NotFoundError, 409: ConflictError, 413: InputError}


class Remote(Service):
    def __init__(self, url: str, key: str | None) -> None:
        if not url.startswith(("http://", "https://")) or holds_secret(url):
            raise InputError(
                f"{URL_VARIABLE} must be a gateway's address, such as http://host:8800, with no key in it."
            )
        if key and not (key.isascii() and key.isprintable()):
            raise InputError(
                f"{KEY_VARIABLE} is not a valid key. `modelyard keys create`, on the server, makes one."
            )
        self.place, self._key = url.rstrip("/").removesuffix("/v1"), key
        timeout = httpx.Timeout(None, connect=10)  # a measurement can take any length of time
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # The environment's proxy and certificates are for the outside world, not for a gateway nearby.
        self._http = httpx.Client(headers=headers, timeout=timeout, trust_env=url.startswith("https://"))
        for route in ROUTES:
            setattr(self, route.method.__name__, partial(self._call, route))

    def submit(
        self, document: Document, folder: Path, overrides: Mapping[str, Any], until: Until, wait: bool
    ) -> list[str]:
        columns = picture_columns(with_fields(document.data, overrides))

        def uploaded(fields: Mapping[str, Any]) -> dict[str, Any]:
            return self._with_uploads(with_fields({}, fields), folder, document.origin, columns)

        own = {name: value for name, value in document.data.items() if name not in overrides}
        data = self._with_uploads(own, folder, document.origin, columns)
        with suppress(ValidationError):  # no sweep, or one whose mistake the gateway will name
            sweep = Sweep.model_validate(data.get("sweep"))
            grid = {
                field: [dotted_fields(uploaded({field: value})).get(field, value) for value in values]
                for field, values in sweep.grid.items()
            }
            data["sweep"] = {"grid": grid, "deploy_best": sweep.deploy_best}
        body: Json = {"spec": data, "overrides": dotted_fields(uploaded(overrides)), "until": until}
        body |= {"origin": document.origin, "lines": list(document.lines.items())}
        return list(self._send("POST", "/training/jobs", **_as_json(body)).json()["ids"])

    def reopen(self, id: str, action: Action, reason: str, wait: bool) -> None:
        self.act(id, action, reason)

    def upload(self, file: Path, picture_columns: Collection[str] = ()) -> str:
        with zipped_pictures(file, picture_columns) as pictures:
            beside = [("pictures", pictures.name, pictures)] if pictures else []
            return self._send_files("/datasets", [("file", file.name, file), *beside])

    def chat_target(self, name: str) -> Model:
        return OwnServer(name, self.place, self._key)

    def evaluate_and_wait(self, id: str) -> None:
        self.evaluate_again(id)
        while self.activity(id).evaluating:
            time.sleep(1)

    def measure_file(
        self, model: str, prompts: Path | None, against: str | None, reporter: Reporter, **options: Any
    ) -> Json:
        id = next((alias.current for alias in self.aliases() if alias.name == model), model)
        seen = [0]

        def new_lines() -> list[LogLine]:
            with suppress(ModelyardError):  # the evaluation itself reports what is wrong
                lines = self.logs(id, seen[-1])
                seen.extend(line.id for line in lines)
                return [line for line in lines if line.stage == MEASURE_LOG]
            return []

        def show_progress() -> None:
            for line in new_lines():
                reporter.info(line.message)

        new_lines()  # those of earlier evaluations
        with every(2, show_progress):
            report = self.measure(model, self.upload(prompts) if prompts else None, against, **options)
        show_progress()
        return report

    def suspects_in_files(
        self, files: Mapping[str, Path], reading: DatasetConfig, encoder: str | None, reporter: Reporter
    ) -> list[Suspect]:
        uploads = list(map(self.upload, files.values()))
        return self.suspects_in_uploads(reading.model_copy(update={"dataset": uploads}), encoder)

    def close(self) -> None:
        self._http.close()

    def _with_uploads(
        self, data: dict[str, Any], folder: Path, origin: str, columns: Collection[str]
    ) -> dict[str, Any]:
        """Upload the local files that the spec names, and return the spec with the uploads' addresses in their
        place.
        """
        data = resolve_paths(data, folder, origin)
        values, changes = dotted_fields(data), dict[str, Any]()
        for field, content, address in addresses_in(data):
            if is_local(address):
                given = as_list(changes.get(field, values[field]))
                found = [
                    new
                    for old in given
                    for new in (self._upload_all(Path(old), content, columns) if old == address else [old])
                ]
                changes[field] = found if len(found) > 1 or isinstance(values[field], list) else found[0]
        return with_fields(data, changes)

    def _upload_all(self, path: Path, content: Content, columns: Collection[str]) -> list[str]:
        if content == "data":
            return [self.upload(file, columns) for file in data_files(path)]
        # The gateway's settings decide what is trusted.
        files = model_files_in(path, Trust(allow_pickle=True, allow_remote_code=True))
        return [self._send_files("/datasets/models", (("files", *each) for each in files.items()))]

    def _send_files(self, route: str, files: Iterable[tuple[str, str, Path]]) -> str:
        """Post a form. Each of its files is given as a field, a name and a path."""
        with ExitStack() as stack:
            try:
                opened = [
                    (field, (name, stack.enter_context(path.open("rb")))) for field, name, path in files
                ]
            except OSError as error:
                raise InputError(
                    f"{error.filename} cannot be read ({error.strerror}). Check the path."
                ) from None
            return str(self._send("POST", route, files=opened).json()["address"])

    def _call(self, route: Route, *positional: object, **named: object) -> Any:
        """Call a method of the service at its route."""
        given = inspect.signature(route.method).bind(self, *positional, **named).arguments
        path = route.path.format_map({name: quote(str(value), safe="") for name, value in given.items()})
        rest = {
            name: value
            for name, value in given.items()
            if name != "self" and value is not None and f"{{{name}}}" not in route.path
        }
        response = self._send(
            route.verb, path, **(_as_json(rest) if route.verb == "POST" else {"params": rest})
        )
        if route.result_type is bytes:
            return response.content
        result = TypeAdapter(route.result_type).validate_python(response.json() if response.content else None)
        # From another machine, a model is reached through the gateway and not at its own endpoint.
        for view in result if isinstance(result, list) else [result]:
            if isinstance(view, dict) and view.get("url"):
                view["url"] = self.place
        return result

    def _send(self, verb: str, path: str, **request: Any) -> httpx.Response:
        try:
            response = self._http.request(verb, f"{self.place}/api/v1{path}", **request)
            if response.is_success:
                if response.content and response.headers.get("content-type") != "image/png":
                    response.json()  # raises if some other server has answered with a web page
                return response
            message = response.json()["error"]["message"]
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ModelyardError(
                f"The gateway at {self.place} does not answer ({error}). Check {URL_VARIABLE}."
            ) from None
        except (ValueError, LookupError, TypeError):
            raise ModelyardError(f"{self.place} is not a modelyard gateway. Check {URL_VARIABLE}.") from None
        if response.status_code in (401, 403):
            raise InputError(f"{message.partition(' Send ')[0]} Put an admin's key in {KEY_VARIABLE}.")
        raise _ERRORS.get(response.status_code, ModelyardError)(message)


def _plain(value: object) -> object:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else str(value)


def _as_json(body: Json) -> Json:
    """httpx's arguments for a JSON body. A spec's YAML may hold a date, which httpx itself would not encode."""
    return {"content": json.dumps(body, default=_plain), "headers": {"Content-Type": "application/json"}}
