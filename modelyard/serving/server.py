"""The life of an endpoint's process: load, announce, serve, drain."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from modelyard.checkpoints.description import Checkpoint
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.gpus import GPUS_VARIABLE
from modelyard.core.listening import announce
from modelyard.serving.admission import Admission
from modelyard.serving.bundle import Bundle
from modelyard.serving.engines.devices import unused_gpu
from modelyard.serving.engines.interface import Engine
from modelyard.serving.engines.selection import select_engine
from modelyard.serving.engines.sizing import served_window
from modelyard.serving.guards import is_loopback
from modelyard.serving.loading import load_app, read_bundle
from modelyard.serving.members import MemberHost

_log = logging.getLogger(__name__)
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so they never reuse a closing one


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
    bundle, checkpoint = read_bundle(bundle_file)
    if not is_loopback(host) and not all(each.key_sha256 for each in bundle.members or [bundle]):
        raise InputError(
            f"{bundle_file}: has no key_sha256, so anyone who reaches {host} could use the model. "
            "Add the SHA-256 of a key of your choice, or leave out --host."
        )
    if GPUS_VARIABLE in os.environ and (warning := unused_gpu(checkpoint.engine, bundle.programs)):
        _log.warning(warning)  # in a pod, where no deployer could look beforehand
    with _bind(host, port) as listener:
        engine: Engine | MemberHost
        if bundle.members:
            engine = MemberHost(bundle_file, bundle, checkpoint, on_loopback=is_loopback(host))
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
    """Takes the port before the model loads, so that a clash shows at once. It does not listen yet."""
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
    """The engine starts while the rest is read."""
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
