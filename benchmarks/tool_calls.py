"""A tool-calling fine-tune of Granite 4.0 350M, through the command line, beside the base model.

python -m benchmarks.tool_calls [--model ID] [--rows 64] [--epochs 1] [--questions 24]

The rows are model-written spoken commands, each answered by a call to one of four tools. The fine-tune is trained
with `omit: [tools]`, so it never reads the tools' descriptions. The base model does. Both pass the default gate, and
are then asked commands that were not in the rows. A call is right if its name and all its arguments are.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx

from benchmarks.extraction import command
from modelyard.core.home import HOME_VARIABLE

COMMAND = str(Path(sys.executable).with_name("modelyard"))
Calls = dict[str, dict[str, Any]]
"""The right call for each command: the tool's `name` and its `arguments`."""


def draw_calls(count: int) -> Calls:
    rng = random.Random(0)
    calls: Calls = {}
    while len(calls) < count:
        question, reply = command(rng)
        answer = json.loads(str(reply["content"]))
        calls[str(question["content"])] = {"name": answer["intent"], "arguments": answer["slots"]}
    return calls


def tools_for(calls: Calls) -> list[dict[str, Any]]:
    properties: dict[str, dict[str, Any]] = {}
    for call in calls.values():
        properties.setdefault(call["name"], {}).update({key: {"type": "string"} for key in call["arguments"]})
    return [
        {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": each}}}
        for name, each in properties.items()
    ]


def chat_of(text: str, call: dict[str, Any]) -> list[dict[str, Any]]:
    reply = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
    return [{"role": "user", "content": text}, reply]


def submit(folder: Path, spec: dict[str, Any]) -> dict[str, Any]:
    checks = {"stress": {"requests": 2}, "safety": {"enabled": False}, "profile": {"enabled": False}}
    (folder / "spec.yaml").write_text(json.dumps(spec | checks | {"generation": {"max_output_tokens": 80}}))
    done = subprocess.run(
        [COMMAND, "submit", folder / "spec.yaml", "--json"], stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise SystemExit(done.stdout)
    model: dict[str, Any] = json.loads(done.stdout)
    return model


def score(url: str, questions: Calls, tools: list[dict[str, Any]]) -> str:
    """The table's cells for how many calls named the right tool, how many were right, and the prompt's length."""
    named = right = tokens = 0
    for text, expected in questions.items():
        request = {"messages": [{"role": "user", "content": text}], "tools": tools, "temperature": 0}
        answer = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=600, trust_env=False)
        reply = answer.raise_for_status().json()
        message = reply["choices"][0]["message"]
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [function | {"arguments": json.loads(function["arguments"])} for function in functions]
        named += [call["name"] for call in calls] == [expected["name"]]
        right += calls == [expected]
        tokens += reply["usage"]["prompt_tokens"]
        if calls != [expected]:
            print(f"{text!r} got {calls or message['content']!r}", file=sys.stderr)
    return f"{named} of {len(questions)} | {right} of {len(questions)} | {tokens / len(questions):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--questions", type=int, default=24)
    options = parser.parse_args()
    calls = draw_calls(options.rows + options.questions)
    tools, shuffled = tools_for(calls), random.Random(0).sample(list(calls.items()), len(calls))
    rows, questions = shuffled[: options.rows], dict(shuffled[options.rows :])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.update({HOME_VARIABLE: str(folder / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"})
        lines = (json.dumps({"messages": chat_of(*row), "tools": tools}) + "\n" for row in rows)
        (folder / "calls.jsonl").write_text("".join(lines))
        tuning = {"dataset": "calls.jsonl", "omit": ["tools"], "training": {"epochs": options.epochs}}
        table = ["| model | right tool | right call | prompt tokens |", "| --- | --- | --- | --- |"]
        try:
            for name, spec in (("base", {}), ("fine-tune", tuning)):
                model = submit(folder, spec | {"name": name, "base_model": options.model})
                print(f"{name}: {json.dumps(model['figures'])}", flush=True)
                table.append(f"| {name} | {score(model['url'], questions, tools)} |")
        finally:
            subprocess.run([COMMAND, "down"], capture_output=True, check=True)
    print("\n".join(table))


if __name__ == "__main__":
    main()
