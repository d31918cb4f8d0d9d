"""The endpoint beside bare llama.cpp, CTranslate2 int8, vLLM and transformers, on a fine-tuned SmolLM2-135M-Instruct.

python -m benchmarks.serving [--rounds 7] [--only speculating,bare,...] [--llama-server FILE] [--vllm-python FILE]
    [--commands] [--snips ADAPTER FILE]
"""

import argparse
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from typing import Any

import httpx
from huggingface_hub import snapshot_download

from benchmarks.extraction import command, constraints_of, exchange, ticket, trained_adapter
from benchmarks.serving_peers import (
    LONGEST_REPLY,
    CTranslate2,
    LlamaCpp,
    Peer,
    Transformers,
    write_reward_model,
)
from modelyard.chat.constraints import CONSTRAINTS_FILE
from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message
from modelyard.checkpoints.conversion import convert
from modelyard.core.hardware import usable_cpus
from modelyard.serving.config import Bundle
from modelyard.training.plan import guess_device

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ("speculating", "q4", "bare", "ctranslate2", "transformers", "reward")
RUN_ONCE = ("transformers", "vllm")  # on a CPU they are slow, and far from the endpoint
WORDS = "time year people way day man thing woman life child world school state family group country".split()  # noqa: SIM905
PROMPT_TOKENS, REPLY_TOKENS, TURN_TOKENS = 256, 64, 32

COMMAND_COLUMNS = ("8 commands", "32 by 8 clients")

Chat = list[Message]
_commands: list[Chat] = []
_peer: Peer


@dataclass(frozen=True)
class Step:
    """Requests that are sent at the same moment."""

    chats: list[Chat]
    replies: int = 1
    tokens: int | None = REPLY_TOKENS
    """None lets each reply end by itself."""
    fixed: int = 0
    greedy: bool = False


Contestant = Callable[[Step], int]


def words(count: int) -> str:
    """One token a word, and new each time, so that no cache holds it."""
    return " ".join(random.choices(WORDS, k=count))


def opening(encoder: ChatEncoder) -> Chat:
    chat: Chat = [{"role": "system", "content": ""}, {"role": "user", "content": words(TURN_TOKENS)}]
    chat[0]["content"] = words(PROMPT_TOKENS - len(encoder.prompt(chat)))
    assert len(encoder.prompt(chat)) == PROMPT_TOKENS
    return chat


def five_turns(encoder: ChatEncoder) -> list[Step]:
    """The history is scripted, so that every contestant reads the same ids."""
    chat, steps = opening(encoder), []
    system_tokens = encoder.prompt(chat).index(encoder.stop_ids[0])
    for _ in range(5):
        steps.append(Step([list(chat)], tokens=TURN_TOKENS, fixed=system_tokens))
        chat.append({"role": "assistant", "content": words(TURN_TOKENS)})
        chat.append({"role": "user", "content": words(TURN_TOKENS)})
    return steps


def workloads(encoder: ChatEncoder) -> dict[str, list[Step]]:
    return {
        "1 reply": [Step([opening(encoder)])],
        "4 replies": [Step([opening(encoder)], replies=4)],
        "8 replies": [Step([opening(encoder)], replies=8)],
        "8 clients": [Step([opening(encoder) for _ in range(8)])],
        "5-turn chat": five_turns(encoder),
        "open chat": [Step([[{"role": "user", "content": f"Write about {words(2)}."}]])],
        "4 extractions": [extraction(encoder) for _ in range(4)],
        "8 commands": [commands(encoder, clients=1) for _ in range(8)],
        "32 by 8 clients": [commands(encoder, clients=8) for _ in range(4)],
    }


def commands(encoder: ChatEncoder, clients: int) -> Step:
    chats = [
        (random.choice(_commands) if _commands else command(random.Random(random.random())))[:1]
        for _ in range(clients)
    ]
    return Step(chats, tokens=None, fixed=encoder.prompt(chats[0]).index(encoder.stop_ids[0]), greedy=True)


def extraction(encoder: ChatEncoder) -> Step:
    """As many tokens as the right reply has, which is what the fine-tune writes."""
    question, answer = ticket(random.Random(random.random()))
    system_tokens = encoder.prompt([question]).index(encoder.stop_ids[0])
    return Step([[question]], tokens=len(encoder.text(answer["content"])), fixed=system_tokens, greedy=True)


@contextmanager
def endpoint(folder: Path, name: str, **fields: Any) -> Iterator[httpx.Client]:
    bundle, address = folder / f"{name}.json", folder / f"{name}.address"
    Bundle(model=name, **{"checkpoint": "checkpoint"} | fields).write(bundle)
    started = time.perf_counter()
    command = [sys.executable, "-P", "-m", "modelyard.serving", str(bundle), "--address-file", str(address)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not address.exists():
                assert process.poll() is None, "the endpoint did not start"
                time.sleep(0.01)
            print(f"The {name} endpoint was ready in {time.perf_counter() - started:.2f} s.", flush=True)
            with httpx.Client(base_url=address.read_text(), timeout=300, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def over_http(client: httpx.Client, step: Step, count: str = "n") -> int:
    def ask(chat: Chat) -> int:
        body = {"messages": chat, count: step.replies, "max_tokens": step.tokens or LONGEST_REPLY}
        body |= {"ignore_eos": step.tokens is not None}
        body |= {"temperature": 0} if step.greedy else {}
        reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return int(reply["usage"]["completion_tokens"])

    with ThreadPoolExecutor(len(step.chats)) as clients:
        return sum(clients.map(ask, step.chats))


def _create_peer(kind: Callable[..., Peer], *arguments: Any) -> None:
    global _peer
    _peer = kind(*arguments)


def _ask_peer(*arguments: Any) -> int:
    return _peer.generate(*arguments)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextmanager
def peer(encoder: ChatEncoder, kind: Callable[..., Peer], *arguments: Any) -> Iterator[Contestant]:
    def ask(step: Step) -> int:
        prompts = [encoder.prompt(chat) for chat in step.chats]
        return process.submit(_ask_peer, prompts, step.replies, step.tokens, step.fixed, step.greedy).result()

    with new_process() as process:
        process.submit(_create_peer, kind, *arguments).result()
        yield ask


def seconds(contestant: Contestant, steps: list[Step], lengths: list[float] | None = None) -> float:
    """`lengths` collects the tokens a reply, of each step whose replies end by themselves."""
    time.sleep(0.05)  # the last contestant's threads spin for a moment
    started = time.perf_counter()
    for step in steps:
        tokens = contestant(step)
        expected = step.tokens and len(step.chats) * step.replies * step.tokens
        assert expected in (None, tokens), f"{tokens} tokens is not the same work"
        if lengths is not None and step.tokens is None:
            lengths.append(tokens / len(step.chats))
    return time.perf_counter() - started


def race(
    contestants: dict[str, Contestant], encoder: ChatEncoder, rounds: int, columns: Sequence[str] = ()
) -> None:
    """Contestants take turns on each workload, so that a noisy moment hits them alike."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    lengths: dict[str, list[float]] = defaultdict(list)
    columns = columns or list(workloads(encoder))
    for contestant in contestants.values():
        for step in (Step([opening(encoder)], tokens=2), *(extraction(encoder) for _ in range(3))):
            contestant(step)
    for number in range(rounds):
        names = [name for name in contestants if number == 0 or name not in RUN_ONCE]
        for workload in columns:
            steps = workloads(encoder)[workload]
            for name in reversed(names) if number % 2 else names:
                times[name, workload].append(seconds(contestants[name], steps, lengths[name]))

    def cell(name: str, column: str) -> str:
        pairs = zip(times[name, column], times["endpoint", column], strict=False)
        return f"{median(times[name, column]):6.2f} ({median(own / ours for own, ours in pairs):4.2f})"

    print("\nMedian seconds (and the median multiple of the endpoint's in the same round)\n")
    print(f"| {'':19} | " + " | ".join(f"{column:13}" for column in columns) + " |")
    print("| --- " * (len(columns) + 1) + "|")
    for name in contestants:
        print(f"| {name:19} | " + " | ".join(cell(name, column) for column in columns) + " |")
    print(
        "\nTokens in a command's reply:",
        ", ".join(f"{name} {fmean(own):.1f}" for name, own in lengths.items()),
    )


def reward_cost(folder: Path, encoder: ChatEncoder, rounds: int) -> None:
    """Scoring is timed inside the same requests as the rest, by the endpoint's own metrics."""
    with new_process() as process:
        process.submit(write_reward_model, download("distilbert/distilgpt2"), folder / "reward").result()
    with endpoint(folder, "ranking", reward_model="reward") as client:

        def scoring_so_far() -> float:
            return float(client.get("/metrics").text.split("modelyard_reward_seconds_sum ")[1].split()[0])

        samples = []
        for _ in range(rounds + 1):
            before = scoring_so_far()
            total = seconds(
                partial(over_http, client, count="best_of"), [Step([opening(encoder)], replies=4)]
            )
            samples.append((total, scoring_so_far() - before))
    total, scoring = (median(column) for column in zip(*samples[1:], strict=True))
    added = scoring / (total - scoring)
    print(f"Best of 4 takes {total:.2f} s, of which scoring takes {scoring:.2f} s: it adds {added:.0%}.")


def download(repository: str) -> Path:
    wanted = ["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=wanted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", type=lambda names: names.split(","), default=PARTS)
    parser.add_argument("--llama-server", help="also serve with this build")
    parser.add_argument("--vllm-python", help="also serve with this environment's vLLM, unquantized")
    parser.add_argument("--commands", action="store_true", help="run only the two workloads of commands")
    parser.add_argument(
        "--snips", nargs=2, type=Path, metavar=("ADAPTER", "FILE"), help="take the commands from SNIPS"
    )
    options = parser.parse_args()
    random.seed(0)
    base = download(MODEL)
    adapter, known = (None, [command(random.Random(seed)) for seed in range(1000)])
    if options.snips:
        adapter, rows = options.snips
        known = [exchange(**json.loads(line)) for line in rows.read_text().splitlines()]
        _commands.extend(known[-1000:])
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch)
        convert(base, model := folder / "merged", "none", adapter or trained_adapter(base), engine="vllm")
        convert(model, folder / "checkpoint", "q8")
        constraints_of(known[:1000]).write(folder / "checkpoint" / CONSTRAINTS_FILE)
        encoder = ChatEncoder.load(folder / "checkpoint")
        endpoints: dict[str, dict[str, Any]] = {"endpoint": {}}
        if "speculating" in options.only:
            endpoints["speculating"] = {"speculate": True}
        if "q4" in options.only:
            convert(model, folder / "q4", "q4")
            endpoints["q4"] = {"checkpoint": "q4"}
        if options.llama_server:
            endpoints["llama-server"] = {"programs": {"llama_server": options.llama_server}}
        if options.vllm_python:
            dtype = "bfloat16" if guess_device().best_precision == "bfloat16" else "float32"
            vllm = {
                "vllm_python": options.vllm_python,
                "vllm_arguments": ["--enforce-eager", "--dtype", dtype],
            }
            endpoints["vllm"] = {"checkpoint": "merged", "programs": vllm}
        peers: dict[str, tuple[Any, ...]] = {
            "bare": (LlamaCpp, folder / "checkpoint"),
            "ctranslate2": (CTranslate2, folder / "ctranslate2"),
            "ctranslate2 workers": (CTranslate2, folder / "ctranslate2", usable_cpus()),
            "transformers": (Transformers, model),
        }
        if not find_spec("ctranslate2"):
            print("Leaving out CTranslate2. To have it: pip install ctranslate2")
            del peers["ctranslate2"], peers["ctranslate2 workers"]
        elif "ctranslate2" in options.only:
            with new_process() as process:
                process.submit(CTranslate2.convert, model, folder / "ctranslate2").result()
        contestants: dict[str, Contestant] = {
            name: partial(over_http, stack.enter_context(endpoint(folder, name, **fields)))
            for name, fields in endpoints.items()
        }
        for name in (name for name in peers if name.split()[0] in options.only):
            contestants[name] = stack.enter_context(peer(encoder, *peers[name]))
        if len(contestants) > 1:
            race(contestants, encoder, options.rounds, COMMAND_COLUMNS if options.commands else ())
        if "reward" in options.only:
            reward_cost(folder, encoder, options.rounds)


if __name__ == "__main__":
    main()
