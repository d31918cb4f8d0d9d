"""A whole takeover on public data, through the real gateway and daemon.

python -m benchmarks.replay banking77 [--model ID] [--train 2500] [--shadow 1581] [--data ../shared/data]
python -m benchmarks.replay snips

A stand-in for the hosted model gives each row's recorded reply. For Banking77 that is what an OpenAI model answered,
and for SNIPS it is people's label as a tool call. The first rows are logged and trained on, and the successor shadows
the rest. Those are then sent once more, to see what callers get from the cascade.
"""

import argparse
import csv
import json
import os
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.submission import COMMAND
from modelyard.core.home import HOME_VARIABLE
from modelyard.evaluation.agreement import same_reply

Json = dict[str, Any]
MIN_AGREEMENT = 0.95
_BATCH = 100
_PATIENCE_SECONDS = 1800


class Row(NamedTuple):
    text: str
    hosted: Json
    people: Json


class Task(NamedTuple):
    rows: list[Row]
    system: str
    request: Json
    """The other fields of each request."""
    spec: Json
    train: int
    shadow: int


def banking77(data: Path) -> Task:
    with (data / "banking77_hosted.csv").open(encoding="utf-8", newline="") as file:
        rows = [
            Row(each["text"], {"content": each["hosted"]}, {"content": each["people"]})
            for each in csv.DictReader(file)
        ]
    intents = ", ".join(sorted({row.people["content"] for row in rows}))
    system = f"Classify the bank customer's message. Reply with exactly one of these intents: {intents}."
    return Task(rows, system, {}, {"base_model": "sentence-transformers/all-MiniLM-L6-v2"}, 2500, 1581)


def snips(data: Path) -> Task:
    rows, slots = [], defaultdict[str, set[str]](set)
    for line in (data / "snips_train.jsonl").read_text(encoding="utf-8").splitlines():
        each = json.loads(line)
        slots[each["intent"]] |= each["slots"].keys()
        function = {"name": each["intent"], "arguments": json.dumps(each["slots"], ensure_ascii=False)}
        call = {"content": None, "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}
        rows.append(Row(each["text"], call, call))
    tools, rules = [], []
    for intent, names in sorted(slots.items()):
        parameters = {"type": "object", "properties": {name: {"type": "string"} for name in sorted(names)}}
        tools.append({"type": "function", "function": {"name": intent, "parameters": parameters}})
        rules += [
            f"When you call {intent}, give `{name}` only if the user said it, and copy their words exactly."
            for name in sorted(names)
        ]
    system = "\n".join(
        ["You are a voice assistant. Answer each request with exactly one call to a tool.", *rules]
    )
    spec = {"base_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "omit": ["system", "tools"]}
    return Task(rows, system, {"tools": tools}, spec, 2500, 1581)


def hosted_model(rows: Sequence[Row]) -> ThreadingHTTPServer:
    """It counts four characters as a token, and knows no answer to anything but the rows."""
    replies = {row.text: row.hosted for row in rows}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            message = replies.get(json.loads(body)["messages"][-1]["content"], {"content": "unknown"})
            choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
            usage = {"prompt_tokens": len(body) // 4, "completion_tokens": len(json.dumps(message)) // 4}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())

        def log_message(self, *_: object) -> None:
            """Stays quiet."""

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def modelyard(*arguments: object) -> Any:
    done = subprocess.run([COMMAND, *map(str, arguments), "--json"], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr + done.stdout)
    return json.loads(done.stdout)


def wait_until(condition: Callable[[], object], seconds: float = _PATIENCE_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(1)
    return bool(holds)


def replay(task: Task, home: Path, url: str) -> None:
    def submit(**spec: object) -> Any:
        (home / "spec.yaml").write_text(json.dumps({"name": "replay", "safety": {"enabled": False}, **spec}))
        return modelyard("submit", home / "spec.yaml")

    def ask(row: Row) -> tuple[bool, Json]:
        """Whether the successor answered, and the reply."""
        messages = [{"role": "system", "content": task.system}, {"role": "user", "content": row.text}]
        body = {"model": "replay", "messages": messages, "temperature": 0, **task.request}
        response = gateway.post("/v1/chat/completions", json=body).raise_for_status()
        return response.headers["x-modelyard-model"] == "replay-v2", response.json()["choices"][0]["message"]

    def report() -> Json:
        response = gateway.get("/api/v1/aliases/replay/report")
        return dict(response.json()) if response.is_success else {}

    def has_seen(count: int) -> bool:
        now = report()
        return bool(now["state"] != "shadowing" or now["compared"] >= count)

    settings = {
        "external": {"hosted": {"url": url, "model": "recorded", "price": {"input": 2.5, "output": 10}}},
        "gateway": {"log_requests_days": 1},
        "automation": {"sensor_seconds": 10},
    }
    (home / "modelyard.yaml").write_text(json.dumps(settings))
    modelyard("promote", submit(external="hosted")["id"])
    gateway = httpx.Client(base_url=modelyard("up", "--detach")["gateway"], timeout=600, trust_env=False)
    for row in task.rows[: task.train]:
        ask(row)
    time.sleep(5)  # the gateway writes its log in batches
    began, takeover = time.monotonic(), {"min_agreement": MIN_AGREEMENT, "cascade": True}
    submit(**task.spec, dataset="requests://replay", takeover=takeover, profile={"enabled": False})
    print(
        f"Trained on {task.train:,} logged requests and deployed in {time.monotonic() - began:.0f} s.",
        flush=True,
    )

    wait_until(report)
    rest = task.rows[task.train : task.train + task.shadow]
    for sent, row in enumerate(rest, start=1):
        ask(row)
        if sent % _BATCH == 0 or sent == len(rest):  # a shadow that falls far behind would get only a sample
            wait_until(partial(has_seen, sent))
    if not wait_until(lambda: report()["state"] == "cascade", 60):
        print(f"No cascade has started. Proven so far: a share of {report()['proven_share'] or 0:.1%}.")
        return
    print(modelyard("aliases", "replay")[-1]["reason"])

    before, answers = report(), list(map(ask, rest))
    time.sleep(5)  # for the last audits
    after, pairs = report(), list(zip(rest, answers, strict=True))
    figures = {
        "answered locally": [is_local for is_local, _ in answers],
        "replies that equal the hosted model's": [same_reply(row.hosted, reply) for row, (_, reply) in pairs],
        "the same, among local replies": [
            same_reply(row.hosted, reply) for row, (own, reply) in pairs if own
        ],
        "the alias is right, by people's labels": [
            same_reply(row.people, reply) for row, (_, reply) in pairs
        ],
        "the hosted model is right": [same_reply(row.people, row.hosted) for row in rest],
    }
    for name, outcomes in figures.items():
        print(f"| {name} | {sum(outcomes) / len(outcomes):.1%} |")
    saved, otherwise = (after[name] - before[name] for name in ("saved", "cost_without"))
    print(f"| of the bill saved, net of audits | {saved / otherwise:.1%} |")
    print(f"| the successor's median latency | {after['shadow_median_seconds'] * 1000:.0f} ms |")


def main() -> None:
    tasks = {each.__name__: each for each in (banking77, snips)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--model", help="The successor's base model.")
    parser.add_argument("--train", type=int, help="How many rows to train on.")
    parser.add_argument("--shadow", type=int, help="How many of the next rows to shadow.")
    options = parser.parse_args()
    task = tasks[options.task](options.data)
    task = task._replace(
        spec=task.spec | ({"base_model": options.model} if options.model else {}),
        train=options.train or task.train,
        shadow=options.shadow or task.shadow,
    )
    with tempfile.TemporaryDirectory() as home, hosted_model(task.rows) as hosted:
        os.environ[HOME_VARIABLE] = home
        try:
            replay(task, Path(home), f"http://127.0.0.1:{hosted.server_port}/v1")
        finally:
            subprocess.run([COMMAND, "down"], capture_output=True, check=True)


if __name__ == "__main__":
    main()
