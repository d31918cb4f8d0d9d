"""Memory and time to merge an adapter into a generated 5 GB Llama, beside peft; to run it for the gate,
whole and a layer at a time; then each profile's cost.

python -m benchmarks.conversion [--gigabytes 5] [--skip-peer] [--skip-profiles]
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from huggingface_hub import snapshot_download

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.config import GateLimits, VllmProgram
from modelyard.checkpoints.conversion import Converter, convert
from modelyard.checkpoints.gate import Gate, from_transformers
from modelyard.checkpoints.passages import Passage
from modelyard.checkpoints.tensors import Array, Tensor, Weights, write_safetensors
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust

Work = Callable[[Path, Path, Path], None]

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
HIDDEN, INNER, VOCABULARY, RANK = 3072, 8192, 128256, 16  # the shapes of Llama 3.2 3B
MATRICES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN // 3, HIDDEN),
    "self_attn.v_proj": (HIDDEN // 3, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}


def download(repository: str) -> Path:
    wanted = ["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=wanted))


def noise(rows: int, columns: int) -> Tensor:
    """One small random block, repeated: the values do not matter, and drawing them all is slow."""

    def blocks() -> Iterator[Array]:
        block = np.random.default_rng(0).normal(0, 0.02, (min(rows, 64), columns)).astype(np.float32)
        return (block[: rows - start] for start in range(0, rows, len(block)))

    return Tensor((rows, columns), "BF16", blocks)


def generate(model: Path, adapter: Path, gigabytes: float) -> None:
    layer_bytes = 2 * sum(rows * columns for rows, columns in MATRICES.values())
    layers = max(1, round((gigabytes * 1e9 - 2 * VOCABULARY * HIDDEN) / layer_bytes))
    ones = Tensor.of(np.ones(HIDDEN))
    weights: Weights = {"model.embed_tokens.weight": noise(VOCABULARY, HIDDEN), "model.norm.weight": ones}
    lora: Weights = {}
    for layer in (f"model.layers.{index}" for index in range(layers)):
        weights[f"{layer}.input_layernorm.weight"] = weights[f"{layer}.post_attention_layernorm.weight"] = (
            ones
        )
        for name, (rows, columns) in MATRICES.items():
            weights[f"{layer}.{name}.weight"] = noise(rows, columns)
            lora[f"base_model.model.{layer}.{name}.lora_A.weight"] = noise(RANK, columns)
            lora[f"base_model.model.{layer}.{name}.lora_B.weight"] = noise(rows, RANK)
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": layers,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    }
    ChatEncoder.load(download(MODELS[0])).save(model)
    (model / "config.json").write_text(json.dumps(config))
    write_safetensors(weights, model / "model.safetensors")
    adapter.mkdir()
    options = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(MATRICES)}
    (adapter / "adapter_config.json").write_text(json.dumps(options))
    write_safetensors(lora, adapter / "adapter_model.safetensors")


def with_modelyard(model: Path, adapter: Path, output: Path) -> None:
    convert(model, output, "q8", adapter)


def with_peft(model: Path, adapter: Path, output: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), adapter
    ).merge_and_unload().save_pretrained(output)


def run_reference(model: Path, adapter: Path, output: Path, *, streamed: bool) -> None:
    """Run the gate's reference in bfloat16, on a machine that is made to look just large enough, or too small."""
    output.mkdir()
    converter = Converter(model, adapter, output, "auto", None, Trust(), SILENT)
    memory = converter.info.size_bytes * (1 if streamed else 3)
    with patch("modelyard.checkpoints.loading.usable_memory", lambda: memory):
        from_transformers(converter.trained_model, [Passage(list(range(8)), 4)], 10, lambda _: None)


def timed(work: Work, *folders: Path) -> tuple[float, float]:
    start = time.perf_counter()
    work(*folders)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def compare_merges(root: Path, gigabytes: float, *, peer: bool) -> None:
    model, adapter, output = root / "model", root / "adapter", root / "output"
    generate(model, adapter, gigabytes)
    print(f"{(model / 'model.safetensors').stat().st_size / 1e9:.2f} GB of bfloat16, LoRA of rank {RANK}")
    merges = {"modelyard: merge and q8": with_modelyard} | ({"peft: merge only": with_peft} if peer else {})
    compare_peaks(merges, model, adapter, output)
    references = {
        "reference, a layer at a time": partial(run_reference, streamed=True),
        "reference, whole": partial(run_reference, streamed=False),
    }
    compare_peaks(references, model, adapter, output)


def compare_peaks(ways: Mapping[str, Work], model: Path, adapter: Path, output: Path) -> None:
    print("\n| | seconds | peak GB | of the first |\n| --- | --- | --- | --- |")
    peaks = []
    for name, work in ways.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, peak = fresh.submit(timed, work, model, adapter, output).result()
        shutil.rmtree(output)
        peaks.append(peak)
        print(f"| {name} | {seconds:.1f} | {peak:.2f} | {peak / peaks[0]:.1f}x |", flush=True)


def compare_profiles(root: Path) -> None:
    print("\n| model | profile | MB | KL | top token | default gate | convert s | gate s |\n|" + " --- |" * 8)
    for repository in MODELS:
        scratch = Path(tempfile.mkdtemp(dir=root))
        converter = Converter(download(repository), None, scratch, "auto", None, Trust(), SILENT)
        gate = Gate(converter, GateLimits(), None, SILENT, VllmProgram())
        for profile in reversed(converter.profiles):
            start = time.perf_counter()
            checkpoint = converter.write(profile, scratch)
            written = time.perf_counter()
            found = gate.measure(scratch, checkpoint)
            print(
                f"| {repository.partition('/')[2]} | {profile} | {found.size_bytes / 1e6:.0f} "
                f"| {found.kl_divergence:.4f} | {found.top_token_agreement:.1%} "
                f"| {'refused' if found.faults(GateLimits()) else 'passes'} "
                f"| {written - start:.1f} | {time.perf_counter() - written:.1f} |",
                flush=True,
            )
    print("\nA model's first row includes running the unquantized model, which the other rows reuse.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5, help="the generated model's size; 0 skips it")
    parser.add_argument("--skip-peer", action="store_true")
    parser.add_argument("--skip-profiles", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        if arguments.gigabytes:
            compare_merges(Path(root), arguments.gigabytes, peer=not arguments.skip_peer)
        if not arguments.skip_profiles:
            compare_profiles(Path(root))


if __name__ == "__main__":
    main()
