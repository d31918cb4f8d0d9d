"""Starts `vllm serve`, for an endpoint or for the gate. vLLM's environment does not need modelyard installed."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from modelyard.chat.vocabulary import sees
from modelyard.checkpoints.config import VllmProgram
from modelyard.checkpoints.files import read_json
from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.errors import ModelyardError
from modelyard.core.hardware import visible_gpus
from modelyard.core.processes import last_lines, python_module
from modelyard.core.schema import Trust
from modelyard.core.supervisor import kill_group, private_socket

SERVED_NAME = "model"
PICTURES_ROUTE = "/inference/v1/generate"
"""The only route that takes pictures together with token ids. The chat API would render the prompt anew."""
_WITH_PICTURES = (
    "--enable-scale-out",
    "--return-tokens-as-token-ids",
    "--limit-mm-per-prompt",
    '{"video": 0}',
)
_LEAST_CACHE_BYTES = 2**27  # The cache is allocated in blocks, and also holds the state of recurrent layers.
_LORA_RANKS = (32, 64, 128, 256, 320, 512)  # vLLM takes no others
_STOP_SECONDS = 15


def vllm_command(
    program: VllmProgram, folder: Path, trust: Trust, socket: Path, options: Sequence[object]
) -> list[str]:
    """The command that serves a checkpoint on a socket, under a supervisor."""
    remote_code = trust.allow_remote_code and inspect_model(folder, trust).remote_code
    return python_module(
        "modelyard.core.supervisor",
        socket,
        *("env", *_environment(python := program.find_vllm())),
        *(python, "-m", "vllm.entrypoints.cli.main", "serve", folder),
        *("--served-model-name", SERVED_NAME),
        *("--generation-config", "vllm"),  # the model's own defaults must not override the spec's
        *("--load-format", "auto" if trust.allow_pickle else "safetensors"),
        # A text fine-tune of a family that sees comes without its image processor.
        *(_WITH_PICTURES if sees(folder) else ["--language-model-only"]),
        "--disable-uvicorn-access-log",
        *(["--trust-remote-code"] if remote_code else []),
        *options,
        *(program.vllm_arguments or []),
        *("--uds", socket),
    )


def tensor_parallel_size(folder: Path) -> int:
    """How many of the visible GPUs vLLM can split this model over.

    Training shards over any number, but vLLM refuses one that does not divide the heads and the layers' widths. Those
    widths are multiples of a power of two.
    """
    config = read_json(folder / "config.json")
    config = config.get("text_config") or config
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    key_heads = config.get("num_key_value_heads") or heads
    size, gpus = 1, len(visible_gpus())
    # Key heads are either split evenly, or each copied to the same number of GPUs.
    while (more := 2 * size) <= gpus and heads % more == 0 and 0 in (key_heads % more, more % key_heads):
        size = more
    return size


def memory_options(weight_bytes: int, cache_bytes: int) -> list[object]:
    """The options that give vLLM a cache of this size on each GPU.

    Otherwise vLLM measures the card's free memory and takes it, and that measurement fails whenever another process
    on the card frees memory. With a fixed size, `--gpu-memory-utilization` only says how much must be free at the
    start.
    """
    cache_bytes = max(cache_bytes, _LEAST_CACHE_BYTES)
    options: list[object] = ["--kv-cache-memory-bytes", cache_bytes]
    if card_bytes := max((gpu.total_bytes for gpu in visible_gpus()), default=0):
        share = min(0.9, max(0.001, (weight_bytes + cache_bytes) / card_bytes))
        options += ["--gpu-memory-utilization", f"{share:.3f}"]
    return options


def lora_options(adapters: Iterable[Path]) -> list[object]:
    """The options that let vLLM batch requests to these adapters, and to later ones of a usual rank."""
    highest = max(read_json(folder / "adapter_config.json")["r"] for folder in adapters)
    rank = next((each for each in _LORA_RANKS if each >= highest), highest)
    return ["--enable-lora", "--max-lora-rank", rank, "--max-loras", 8, "--max-cpu-loras", 256]


@contextmanager
def running_vllm(
    program: VllmProgram, folder: Path, trust: Trust, options: Sequence[object]
) -> Iterator[Callable[[dict[str, Any]], dict[str, Any]]]:
    """Start vLLM, and yield a function that answers completion requests, with or without pictures.

    All its processes end with the block.
    """
    import httpx

    socket = private_socket()
    log = socket.with_name("log")
    with log.open("wb") as output:
        server = subprocess.Popen(
            vllm_command(program, folder, trust, socket, options),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    client = httpx.Client(base_url="http://localhost", transport=httpx.HTTPTransport(uds=str(socket)))

    def is_ready() -> bool:
        with suppress(httpx.TransportError):
            return client.get("/health").is_success
        return False

    def complete(request: dict[str, Any]) -> dict[str, Any]:
        try:
            route = PICTURES_ROUTE if "content_parts" in request else "/v1/completions"
            answer = client.post(route, json={"model": SERVED_NAME, **request}, timeout=None)
            body = answer.raise_for_status().json()
            return {**body, **body["choices"][0]}
        except httpx.HTTPError as error:
            raise ModelyardError(f"vLLM cannot run the checkpoint:\n{_log_tail(log) or error}") from None

    try:
        while not is_ready():
            if server.poll() is not None:
                raise ModelyardError(f"vLLM cannot load the checkpoint:\n{_log_tail(log)}")
            time.sleep(0.1)
        yield complete
    finally:
        client.close()
        with suppress(subprocess.TimeoutExpired):
            server.communicate(timeout=_STOP_SECONDS)  # closes its standard input
        kill_group(server.pid)
        shutil.rmtree(socket.parent, ignore_errors=True)


def _environment(python: str) -> list[str]:
    """The arguments of `env` that set vLLM's variables."""
    unset = ["VLLM_API_KEY"]  # only this user can open the socket
    if python != sys.executable:
        unset += ["PYTHONPATH", "PYTHONHOME"]
    defaults = {
        # Its workers would otherwise listen for each other on the network.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # FlashInfer's sampler compiles itself at the start, which fails on a machine without `nvcc`.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    variables = {name: value for name, value in defaults.items() if name not in os.environ} | {
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",  # for ninja
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        # Its workers rename themselves, which would overwrite the mark by which `Process.stop` finds them.
        "SPT_NOENV": "1",
    }
    return [*(f"-u{name}" for name in unset), *(f"{name}={value}" for name, value in variables.items())]


def _log_tail(log: Path) -> str:
    return last_lines(log, 20)
