"""Many streams from a slow provider at once: `python -m benchmarks.streams [--litellm PROGRAM]`.

The same callers ask a stand-in provider directly, through the gateway, and through LiteLLM's proxy. All of them start
at the same moment, and each then asks again as soon as its reply has ended. LiteLLM needs a virtual environment of its
own, with `litellm[proxy]` in it. Both proxies run as one process and check a key. The gateway also logs requests.
"""

import argparse
import asyncio
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import psutil
import uvloop
import yaml
from aiohttp import web

from benchmarks.gateway import CHAT, gateway, p99, stand_in
from modelyard.control.promotion import promote
from modelyard.core.home import Home
from modelyard.core.probing import ask
from modelyard.installation.yard import Yard
from modelyard.registry.keys import Keys, Role
from modelyard.registry.records import Status
from modelyard.registry.statuses import Draft

THINKING_SECONDS, TOKENS, TOKEN_SECONDS = 1, 40, 0.1
MESSAGES = [{"role": "system", "content": "Be brief. " * 300}, {"role": "user", "content": "Hello there!"}]
OFFLINE = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
"""The files that LiteLLM downloads unless it is told to use its own copies."""


def serve_provider(listener: socket.socket) -> None:
    async def answer(request: web.Request) -> web.StreamResponse:
        def event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            return f"data: {json.dumps(head | {'choices': [choice]})}\n\n".encode()

        await request.read()
        head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk",
            "created": 1,
            "model": "big",
        }
        response, began = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), time.monotonic()
        await response.prepare(request)
        await response.write(event({"role": "assistant", "content": ""}))
        for number in range(TOKENS):
            await asyncio.sleep(began + THINKING_SECONDS + number * TOKEN_SECONDS - time.monotonic())
            await response.write(event({"content": f"word{number} "}))
        await response.write_eof(event({}, "stop") + b"data: [DONE]\n\n")
        return response

    app = web.Application()
    app.router.add_post(CHAT, answer)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None, loop=uvloop.new_event_loop())


def hosted_alias(yard: Yard, provider: str) -> None:
    settings = {
        "external": {"big": {"url": f"{provider}/v1", "model": "big"}},
        "gateway": {"log_requests_days": 1},
    }
    yard.home.settings_file.write_text(yaml.safe_dump(settings))
    [model] = yard.statuses.create([Draft({"name": "bot", "external": "big"}, {})], "benchmark")
    promote(yard, yard.statuses.move(model, Status.DEPLOYED, "benchmark", "").id, "benchmark")


@contextmanager
def litellm(program: Path, folder: Path, provider: str, key: str) -> Iterator[str]:
    model = {"model": "openai/big", "api_base": f"{provider}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "bot", "litellm_params": model}],
        "general_settings": {"master_key": key},
    }
    (folder / "litellm.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    environment = {"PATH": os.environ["PATH"], "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    environment |= {f"LITELLM_LOCAL_{name}": "True" for name in OFFLINE}
    with subprocess.Popen(
        [program, *options], cwd=folder, env=environment, stdout=subprocess.DEVNULL
    ) as process:
        try:
            while not ask(f"http://127.0.0.1:{port}/health/readiness") and process.poll() is None:
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def call(url: str, key: str, callers: int, turns: int) -> tuple[list[float], list[float]]:
    """The seconds until each reply's first token, and until its end."""
    firsts, ends = [], []

    async def caller() -> None:
        for _ in range(turns):
            began, received = time.perf_counter(), b""
            async with client.post(
                url + CHAT, json={"model": "bot", "messages": MESSAGES, "stream": True}
            ) as reply:
                while b"word0 " not in received and not reply.content.at_eof():
                    received += await reply.content.readany()
                firsts.append(time.perf_counter() - began)
                received += await reply.read()
            ends.append(time.perf_counter() - began)
            assert received.count(b"word") == TOKENS, received[-500:]

    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True) as client:
        await asyncio.gather(*(caller() for _ in range(callers)))
    return firsts, ends


def cpu_seconds(url: str) -> float:
    """The CPU time so far of the child process that listens at `url`."""
    for child in psutil.Process().children(recursive=True):
        if any(
            each.status == "LISTEN" and url.endswith(f":{each.laddr.port}")
            for each in child.net_connections()
        ):
            return float(sum(child.cpu_times()[:2]))
    raise SystemExit(f"Nothing listens at {url}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", type=Path, help="the `litellm` program of another virtual environment")
    parser.add_argument("--streams", type=int, nargs="+", default=[50, 200, 500])
    parser.add_argument("--turns", type=int, default=3, help="requests from each caller")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        provider = stack.enter_context(stand_in(serve_provider))
        yard = Yard(Home(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        hosted_alias(yard, provider)
        key = Keys(yard.database).create("benchmark", Role.CHAT)
        proxies = {"modelyard": (stack.enter_context(gateway(yard)), key)}
        if arguments.litellm:
            peer = litellm(arguments.litellm.absolute(), yard.home.root, provider, f"sk-{key}")
            proxies["LiteLLM"] = stack.enter_context(peer), f"sk-{key}"
        for url, secret in proxies.values():
            uvloop.run(call(url, secret, 2, 1))  # the first requests import code
        print(f"{'':19}{'seconds added: first token':>28}{'whole reply':>18}")
        print(f"{'streams':9}{'':10}{'median':>19}{'p99':>9}{'median':>9}{'p99':>9}{'CPU ms a request':>19}")
        for streams in arguments.streams:
            direct = uvloop.run(call(provider, key, streams, arguments.turns))
            for name, (url, secret) in proxies.items():
                before = cpu_seconds(url)
                through = uvloop.run(call(url, secret, streams, arguments.turns))
                time.sleep(1)  # what a proxy writes after its replies counts too
                cpu = (cpu_seconds(url) - before) / (streams * arguments.turns)
                added = (
                    figure(times) - figure(plain)
                    for times, plain in zip(through, direct, strict=True)
                    for figure in (statistics.median, p99)
                )
                print(
                    f"{streams:<9}{name:20}{''.join(f'{each:9.3f}' for each in added)}{cpu * 1000:19.1f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
