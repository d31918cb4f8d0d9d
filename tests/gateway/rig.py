"""A gateway on loopback, with small real servers behind it that misbehave on request."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager

import httpx
import openai
import uvicorn
import yaml
from aiohttp import web

from modelyard.core.errors import ModelyardError
from modelyard.core.home import Home
from modelyard.gateway.app import create_app
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.registry.statuses import Draft
from modelyard.registry.traffic import Traffic
from tests.homes import wait_until

HELLO = [{"role": "user", "content": "Hello"}]


class StandIn:
    """An endpoint whose `mode` is ok, drop, hang, a status, garbage, or for streams stall, error or cut.

    It answers only while `flowing` is set, and its /health says that it is at work unless it hangs or stalls.
    """

    def __init__(self, id, loop):
        self.id, self.mode, self.text = id, "ok", None
        self.requests, self.headers, self.disconnects = [], [], 0
        self.reasoning, self.probes, self.open_requests = None, 0, 0
        self.choices = (
            None  # if set, these are sent as they are: one for a whole reply, or one for each chunk
        )
        self.flowing = threading.Event()
        self.flowing.set()
        self._loop, self._runner = loop, None
        self.start()

    def start(self):
        if not self._runner:
            self._run(self._start())
        return self.url

    def stop(self):
        if self._runner:
            self._run(self._runner.cleanup())
            self._runner = None

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    async def _start(self):
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        if request.path == "/health":
            self.probes += 1
            status = 503 if self.mode in ("hang", "stall") else 200
            return web.json_response({"open_requests": self.open_requests}, status=status)
        self.open_requests += 1
        try:
            return await self._answer(request, await request.clone(client_max_size=32 << 20).json())
        except asyncio.CancelledError:
            self.disconnects += 1
            raise
        finally:
            self.open_requests -= 1

    async def _flow(self):
        while not self.flowing.is_set():
            await asyncio.sleep(0.01)

    async def _answer(self, request, body):
        self.requests.append(body)
        self.headers.append(request.headers)
        text = self.text or f"Reply {os.urandom(4).hex()} here."
        if isinstance(self.mode, int):
            return web.json_response({"error": {"message": "No.", "param": "top_p"}}, status=self.mode)
        if self.mode == "garbage":
            return web.Response(text="<html>")
        if self.mode == "hang":
            await asyncio.sleep(60)
        if self.mode == "drop":
            request.transport.abort()
            return web.Response()
        if self.choices:
            chunks = [json.dumps({"choices": [choice]}) for choice in self.choices]
            events = "".join(f"data: {each}\n\n" for each in [*chunks, "[DONE]"])
            return web.Response(text=events if body.get("stream") else chunks[0])
        if body.get("stream") is True:
            return await self._stream(request, text)
        await self._flow()
        message = {"role": "assistant", "content": text, "reasoning_content": self.reasoning}
        said = {"text": text} if "prompt" in body else {"message": message}
        return web.json_response({"id": "own", "model": self.id, "choices": [{"index": 0, **said}]})

    async def _stream(self, request, text):
        async def send(event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        def chunk(**delta):
            return {"id": "own", "model": self.id, "choices": [{"index": 0, "delta": delta}]}

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await send(chunk(role="assistant", content=""))
        if self.mode == "stall":
            await asyncio.sleep(60)
        if self.mode == "error":
            await send({"error": {"message": "The engine died."}})
            return response
        if self.reasoning:
            await send(chunk(reasoning_content=self.reasoning))
            await self._flow()
        await send(chunk(content=text[:3]))
        if self.mode == "cut":
            return response
        await self._flow()
        await send(chunk(content=text[3:]))
        await response.write(b"data: [DONE]\n\n")
        return response


class Rig(ExitStack):
    def __init__(self, home):
        super().__init__()
        self.yard = Yard(Home(home))
        self.endpoints, self.starts, self.unstartable = {}, [], set()
        self.may_start = threading.Event()
        self.may_start.set()
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(self.yard.database.close)
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.callback(lambda: [endpoint.stop() for endpoint in self.endpoints.values()])
        self.callback(self.may_start.set)

    def configure(self, **settings):
        self.yard.home.settings_file.write_text(yaml.safe_dump(settings))

    def create(self, name, arena=None):
        document = {"name": name, "base_model": "some/model", "arena": arena}
        return self.yard.statuses.create([Draft(document, {})], "test")[0]

    def deploy(self, name, arena=None, mode="ok", awaiting=()):
        submission = self.create(name, arena)
        endpoint = self.endpoints[submission.id] = StandIn(submission.id, self._loop)
        endpoint.mode = mode
        self.yard.statuses.move(submission, Status.DEPLOYED, "test", "", url=endpoint.url, awaiting=awaiting)
        return endpoint

    def move(self, endpoint, status):
        self.yard.statuses.move(self.yard.submissions.get(endpoint.id), status, "test", "")

    def put_to_sleep(self, endpoint):
        self.yard.submissions.set_endpoint(self.yard.submissions.get(endpoint.id), None, asleep=True)
        endpoint.stop()

    def _ensure_running(self, id):
        self.starts.append(id)
        self.may_start.wait(30)
        if id in self.unstartable:
            raise ModelyardError("The checkpoint is damaged.")
        url = self.endpoints[id].start()
        self.yard.submissions.set_endpoint(self.yard.submissions.get(id), url)
        return url

    def serve(self, **settings):
        """In this process, on loopback whatever `host` says. Serving again is a restart."""
        if hasattr(self, "_running"):
            self.stop()
        app = create_app(
            self.yard, self.yard.settings.gateway.model_copy(update=settings), self._ensure_running
        )
        self.gateway = app.state.gateway
        self.gateway.rng.seed(0)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        self._running = self.enter_context(ExitStack())
        self._running.callback(thread.join)
        self._running.callback(setattr, server, "should_exit", True)
        self._connect(f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread.start()
        return self

    def stop(self):
        self._running.close()

    @contextmanager
    def process(self, *arguments):
        address = self.yard.home.root / "address"
        address.unlink(missing_ok=True)
        with subprocess.Popen(**self.command("--address-file", address, *arguments)) as process:
            try:
                wait_until(lambda: address.exists() or process.poll() is not None)
                self._connect(address.read_text())
                yield process
            finally:
                process.kill()

    def command(self, *arguments):
        return {
            "args": [sys.executable, "-P", "-m", "modelyard.gateway", *map(str, arguments)],
            "env": os.environ | {"MODELYARD_HOME": str(self.yard.home.root)},
        }

    def _connect(self, url):
        self.url = url
        self.http = self.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False))
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=self.http
        )

    def chat(self, model, messages=HELLO, **fields):
        return self.http.post("/v1/chat/completions", json={"model": model, "messages": messages, **fields})

    def answerer(self, model, messages=HELLO, *, stream=False):
        """Who answers, and with what, through OpenAI's own client."""
        reply = self.openai.chat.completions.create(model=model, messages=messages, stream=stream)
        if not stream:
            return reply.model, reply.choices[0].message.content
        chunks = list(reply)
        (id,) = {chunk.model for chunk in chunks}
        return id, "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)

    def answerers(self, model, times=20):
        return [self.chat(model).raise_for_status().headers["x-modelyard-model"] for _ in range(times)]

    def battle(self, arena):
        return self.http.post("/api/v1/battles", json={"arena": arena, "messages": HELLO})

    def traffic(self, endpoint):
        """Requests and errors. Stopping the gateway writes what it still holds."""
        self.stop()
        window = Traffic(self.yard.database).window(endpoint.id, 0)
        return window.requests, window.errors

    def calls(self):
        self.stop()
        return Traffic(self.yard.database).calls(list(self.endpoints), 0)

    def rows(self, table):
        with self.yard.database.read() as connection:
            return connection.execute(table.select()).all()
