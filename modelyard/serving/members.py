"""Serves the members of a bundle from one engine, each at a path of its own, and follows the bundle's changes."""

import asyncio
import logging
from pathlib import Path

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from modelyard.checkpoints.description import Checkpoint
from modelyard.core.redaction import describe
from modelyard.serving.admission import Admission
from modelyard.serving.api_errors import ApiError
from modelyard.serving.bundle import Bundle
from modelyard.serving.engines.interface import Capacity
from modelyard.serving.engines.rolling import AdapterOnEngine, RollingEngine
from modelyard.serving.engines.sizing import served_window
from modelyard.serving.loading import checkpoint_of, load_app

_log = logging.getLogger(__name__)
_WATCH_SECONDS = 0.2


class MemberHost:
    def __init__(self, file: Path, bundle: Bundle, checkpoint: Checkpoint, *, on_loopback: bool) -> None:
        self._file, self._bundle, self._on_loopback = file, bundle, on_loopback
        self._checkpoint = checkpoint
        self._engine = RollingEngine(bundle, checkpoint)
        self._admission = Admission(Capacity(0, 0), bundle.max_waiting)
        self._members: dict[str, tuple[Bundle, ASGIApp]] = {}
        self._state = {"revision": "", "refused": ""}
        self._following: asyncio.Task[None] | None = None

    async def load(self) -> ASGIApp:
        content = self._file.read_bytes()
        await self._serve(Bundle.from_bytes(content, str(self._file)))
        self._following = asyncio.create_task(self._follow(content))
        return self

    async def died(self) -> str:
        return await self._engine.died()

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])
        await self._engine.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = "/".join(scope["path"].split("/")[:3])
        app: ASGIApp = ApiError(404, "No such model shares this engine.", code="model_not_found").response()
        if path in self._members:
            app, scope = self._members[path][1], {**scope, "path": scope["path"].removeprefix(path) or "/"}
        elif path == "/health":
            identity = {"model": self._bundle.model, "attempt": self._bundle.attempt}
            status = 503 if self._engine.current.health().stalled else 200
            app = JSONResponse(identity | self._state | {"members": list(self._members)}, status)
        await app(scope, receive, send)

    async def _follow(self, content: bytes) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if content == (content := self._file.read_bytes()):
                continue
            wanted = Bundle.from_bytes(content, str(self._file))
            try:
                await self._serve(wanted)
            except Exception as error:  # one member's fault must not end the others
                _log.error(describe(error))
                self._state["refused"] = wanted.revision

    async def _serve(self, wanted: Bundle) -> None:
        """Change the members. Open requests end where they began, even those of a member that leaves."""
        group = wanted.within(self._file.parent)
        members = [(each, checkpoint_of(each)) for each in group.members]
        adapters = [Path(each.checkpoint) / checkpoint.weights for each, checkpoint in members]
        windows = [served_window(each.generation, group, self._checkpoint) for each in group.members]
        await self._engine.serve(list(dict.fromkeys(adapters)), max(windows))
        self._admission.capacity = self._engine.current.capacity
        loaded = {}
        for (member, checkpoint), adapter, window in zip(members, adapters, windows, strict=True):
            known, app = self._members.get(member.path, (None, None))
            if app is None or known != member:
                engine = AdapterOnEngine(self._engine, adapter)
                app = await asyncio.to_thread(
                    load_app,
                    member,
                    checkpoint,
                    engine,
                    window,
                    self._admission,
                    on_loopback=self._on_loopback,
                )
            loaded[member.path] = member, app
        self._members, self._state = loaded, {"revision": wanted.revision, "refused": ""}
