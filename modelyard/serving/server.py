"""An endpoint's process: it loads the bundle, announces its address, serves, and drains when told to stop.

The process serves either one model, or several adapters that share an engine.
"""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from modelyard.chat.constraints import CONSTRAINTS_FILE, Constraints
from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.config import CHECKPOINT_FILE, Checkpoint
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.hardware import GPUS_VARIABLE, usable_cpus
from modelyard.core.processes import announce
from modelyard.core.redaction import describe
from modelyard.serving.api_errors import ApiError
from modelyard.serving.app import create_app
from modelyard.serving.classifier import AnyPlanner, ClassifierPlanner
from modelyard.serving.config import Bundle
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.engines.interface import Capacity, Engine, Generator
from modelyard.serving.engines.selection import AdapterOnEngine, RollingEngine, select_engine
from modelyard.serving.engines.sizing import served_window, unused_gpu
from modelyard.serving.guards import is_loopback
from modelyard.serving.prompts import Planner
from modelyard.serving.traffic import Admission, Metrics

if TYPE_CHECKING:
    from modelyard.serving.reward import RewardScorer

_log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.2

# This is longer than clients keep an idle connection, so they never reuse one that is being closed.
_KEEP_ALIVE_SECONDS = 75


# Loading a bundle


def _read_bundle(bundle_file: Path) -> tuple[Bundle, Checkpoint]:
    try:
        bundle = Bundle.read(bundle_file).within(bundle_file.parent)
        checkpoint = _checkpoint_of(bundle)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except ModelyardError as error:
        raise InputError(str(error)) from None
    if bundle.generation.best_of > 1 and not bundle.reward_model:
        raise InputError(f"{bundle_file}: best_of is above 1, which needs a reward_model. Add one, or use 1.")
    return bundle, checkpoint


def _checkpoint_of(bundle: Bundle) -> Checkpoint:
    return Checkpoint.read(Path(bundle.checkpoint) / CHECKPOINT_FILE)


def load_app(
    bundle: Bundle,
    checkpoint: Checkpoint,
    engine: Generator,
    window: int,
    admission: Admission,
    *,
    on_loopback: bool,
) -> Starlette:
    """Loads one model's tokenizer and reward model, and builds its routes. The engine need not have started yet."""
    slots = engine.capacity.slots
    planner = _load_planner(bundle, checkpoint, window)
    scorer = _load_scorer(bundle) if bundle.reward_model else None
    _log.info(
        f"{bundle.model} runs on {checkpoint.engine} with {slots} slots. A prompt and its reply share "
        f"{window} tokens, of which the prompt may take {planner.max_input_tokens}."
    )
    metrics = Metrics(bundle.model, checkpoint.engine, slots, admission)
    endpoint = Endpoint(engine, admission, scorer, metrics)
    return create_app(bundle, planner, endpoint, metrics, on_loopback=on_loopback)


def _load_planner(bundle: Bundle, checkpoint: Checkpoint, window: int) -> AnyPlanner:
    folder = Path(bundle.checkpoint)
    if checkpoint.is_classifier:
        return ClassifierPlanner(folder, bundle.generation)
    encoder, learned = ChatEncoder.load(folder, bundle.chat_format), folder / CONSTRAINTS_FILE
    for note in encoder.notes:
        _log.warning(note)
    constraints = Constraints.read(learned) if learned.exists() else None
    return Planner(encoder, bundle.generation, window, bool(bundle.reward_model), constraints)


def _load_scorer(bundle: Bundle) -> "RewardScorer":
    import torch

    from modelyard.serving.reward import RewardScorer

    torch.set_num_threads(bundle.threads or usable_cpus())
    return RewardScorer.load(Path(str(bundle.reward_model)), bundle.trust)


# Several adapters on one engine


class _MemberHost:
    """Serves a bundle's members from one engine, each at its own path, and reloads when the bundle's file changes."""

    def __init__(self, file: Path, bundle: Bundle, checkpoint: Checkpoint, *, on_loopback: bool) -> None:
        self._file, self._bundle, self._on_loopback = file, bundle, on_loopback
        self._checkpoint = checkpoint
        self._engine = RollingEngine(bundle, checkpoint)
        self._admission = Admission(Capacity(0, 0), bundle.max_waiting)
        self._members: dict[str, tuple[Bundle, ASGIApp]] = {}
        self._state = {"revision": "", "refused": ""}
        self._watching: asyncio.Task[None] | None = None

    async def load(self) -> ASGIApp:
        content = self._file.read_bytes()
        await self._serve(Bundle.from_bytes(content, str(self._file)))
        self._watching = asyncio.create_task(self._watch_bundle(content))
        return self

    async def died(self) -> str:
        return await self._engine.died()

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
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

    async def _watch_bundle(self, content: bytes) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if content == (content := self._file.read_bytes()):
                continue
            wanted = Bundle.from_bytes(content, str(self._file))
            try:
                await self._serve(wanted)
            except Exception as error:  # one member that fails to load must not stop the others
                _log.error(describe(error))
                self._state["refused"] = wanted.revision

    async def _serve(self, wanted: Bundle) -> None:
        """Switch to these members. Open requests finish on the engine they began on, even if their member leaves."""
        group = wanted.within(self._file.parent)
        members = [(each, _checkpoint_of(each)) for each in group.members]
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


# Running the server


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to `serve`. uvicorn would raise them again, and a clean stop should exit with 0."""
        yield


async def serve(bundle_file: Path, host: str, port: int, address_file: Path | None) -> None:
    """Serves until SIGTERM or SIGINT. Raises if the engine dies, so that a supervisor can restart it."""
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    bundle, checkpoint = _read_bundle(bundle_file)
    if not is_loopback(host) and not all(each.key_sha256 for each in bundle.members or [bundle]):
        raise InputError(
            f"{bundle_file}: has no key_sha256, so anyone who reaches {host} could use the model. "
            "Add the SHA-256 of a key of your choice, or leave out --host."
        )
    if GPUS_VARIABLE in os.environ and (warning := unused_gpu(checkpoint.engine, bundle.programs)):
        _log.warning(warning)  # In a pod, the deployer had no way to check this beforehand.
    with _bind(host, port) as listener:
        engine: Engine | _MemberHost
        if bundle.members:
            engine = _MemberHost(bundle_file, bundle, checkpoint, on_loopback=is_loopback(host))
            load = engine.load()
        else:
            window = served_window(bundle.generation, bundle, checkpoint)
            engine = select_engine(bundle, checkpoint, window)
            load = _load(bundle, checkpoint, engine, window, is_loopback(host))
        stopped = asyncio.create_task(stop.wait())
        try:
            loading = asyncio.create_task(load)
            await asyncio.wait((loading, stopped), return_when=asyncio.FIRST_COMPLETED)
            if not loading.done():
                loading.cancel()
                await asyncio.wait((loading,))
                return
            server = _Server(_server_config(loading.result(), bundle))
            listener.listen(server.config.backlog)
            url = announce(host, listener.getsockname()[1], address_file)
            _log.info(f"Serving {bundle.model} at {url}")
            serving = asyncio.create_task(server.serve([listener]))
            died = asyncio.create_task(engine.died())
            await asyncio.wait((serving, stopped, died), return_when=asyncio.FIRST_COMPLETED)
            if stop.is_set():
                await asyncio.sleep(bundle.linger_seconds)
            _log.info("Stopping once open requests have ended.")
            server.should_exit = True
            await serving
            if died.done() and not stop.is_set():
                raise ModelyardError(died.result())
        finally:
            await engine.close()


def _bind(host: str, port: int) -> socket.socket:
    """Binds the port without listening yet. This comes before the model loads, so that a clash shows at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        ) from None
    return listener


async def _load(
    bundle: Bundle, checkpoint: Checkpoint, engine: Engine, window: int, on_loopback: bool
) -> ASGIApp:
    """Starts the engine, and loads the rest of the app meanwhile."""
    admission = Admission(engine.capacity, bundle.max_waiting)
    reading = asyncio.create_task(
        asyncio.to_thread(load_app, bundle, checkpoint, engine, window, admission, on_loopback=on_loopback)
    )
    try:
        await engine.start()
    finally:
        app = await reading
    return app


def _server_config(app: ASGIApp, bundle: Bundle) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=round(bundle.drain_seconds),
    )
    config.load()
    return config
