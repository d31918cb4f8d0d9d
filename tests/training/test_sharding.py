"""Each kind of run, in two processes and in one. Starting a process takes longer than training a tiny model, so the
same two ranks take all of the runs in turn. test_parallel.py tests how ranks are started.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from transformers import AutoModelForSequenceClassification

from modelyard.chat.pictures import referenced_hash
from modelyard.training import sharding
from modelyard.training.fitting import fit
from modelyard.training.preparation import prepare_run
from modelyard.training.run import run
from modelyard.training.trainers import base
from tests import tiny
from tests.checkpoints.models import GEMMA4_E2B, GRANITE4_H, QWEN3_5, QWEN3_MOE
from tests.seeing import write_seeing_model
from tests.training.conftest import CHATS, PAIRS, SENTENCE, chat, make_job, make_task
from tests.training.test_seeing import FILES
from tests.training.test_seeing import ROWS as PICTURE_ROWS

pytestmark = pytest.mark.slow

MODELS = {
    "llama": {"num_hidden_layers": 3, "intermediate_size": 129},  # an odd size is split unevenly
    "qwen2": {},
    "mixtral": {"num_local_experts": 4},
    # Only peft can merge an adapter into this one's experts.
    "qwen2_moe": QWEN3_MOE | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": QWEN3_5,
    "gemma2": {"head_dim": 16},  # the check for packing fails in the middle of a layer
    "gemma4_text": GEMMA4_E2B,  # later layers attend to the keys of earlier ones
    "granitemoehybrid": GRANITE4_H,
}
# The process that gets the long row needs a pass more than the other.
UNEVEN = [chat("Go on.", SENTENCE * 20), *CHATS[:7]]
RUNS = {
    "sft": ("llama", UNEVEN, {}),
    "copies": ("llama", UNEVEN, {"shard": False}),
    "dpo": ("llama", PAIRS, {"method": "dpo"}),
    "recomputed": (
        "llama",
        PAIRS,
        {"method": "dpo", "gradient_checkpointing": True, "target_modules": ["q_proj"]},
    ),
    "kto": ("llama", PAIRS[:4], {"method": "kto"}),
    "reward": ("llama", PAIRS, {"method": "reward", "added_tokens": ["Pebble."]}),
    "merged by peft": ("qwen2_moe", PAIRS, {"method": "reward", "added_tokens": ["Pebble."]}),
    "qlora": ("qwen2", PAIRS, {"method": "reward", "lora_type": "qlora"}),
    "dora": ("llama", PAIRS, {"method": "dpo", "lora_type": "dora"}),
    "embeddings": ("llama", CHATS, {"train_embeddings": True, "gradient_checkpointing": True}),
    "experts": ("mixtral", CHATS, {"gradient_checkpointing": True}),
    "recurrent": ("qwen3_5_text", CHATS, {}),
    "unpacked": ("gemma2", CHATS, {}),
    "shared keys": ("gemma4_text", CHATS, {}),
    "mamba": ("granitemoehybrid", CHATS, {"gradient_checkpointing": True}),
    "continued": ("llama", PAIRS, {"method": "dpo"}),  # from the adapter that has DoRA
    "pictures": ("qwen3_vl", [*PICTURE_ROWS, *CHATS[:3]], {}),
}
COMMON = {"batch_size": 2, "learning_rate": 0.001, "shard": True}


def job_of(name, root, folder):
    model, rows, _ = RUNS[name]
    job = make_job(
        folder, root / model, rows, rows[-3:], root / "dora/output" if name == "continued" else None
    )
    if name == "pictures":
        (pictures := job.inputs["dataset"] / "pictures").mkdir(exist_ok=True)
        for url, content in FILES.items():
            (pictures / referenced_hash(url)).write_bytes(content)
    return job


def train_as_a_rank(root):
    torch.distributed.init_process_group(
        "gloo", (root / "store").as_uri(), rank=int(os.environ["RANK"]), world_size=2
    )
    find_layers, shard, layers, whole_layers = sharding.repeated_layers, sharding._shard, [], []

    def remember_layers(model):
        layers[:] = find_layers(model)[1]
        return find_layers(model)

    def count_whole_layers(layer, mesh, apart):
        weights = (next(each.parameters()) for each in layers)
        whole_layers.append(sum(not (one.is_meta or isinstance(one, DTensor)) for one in weights))
        shard(layer, mesh, apart)

    gather, gathered = sharding._GatherInPlace.__call__, [0]

    def measure_gather(self, output_tensor, *arguments, **options):
        gathered.append(output_tensor.nbytes)
        return gather(self, output_tensor, *arguments, **options)

    sharding._GatherInPlace.__call__ = measure_gather

    sharding.repeated_layers, sharding._shard = remember_layers, count_whole_layers
    enable_fast_head, fast_heads = base.enable_fast_head, []
    base.enable_fast_head = lambda model: fast_heads.append(enable_fast_head(model))
    for name, (_, _, options) in RUNS.items():
        # The two share their folders, as on one machine, but each prepares the run for itself.
        for rank in range(2):
            if rank == torch.distributed.get_rank():
                job = job_of(name, root, root / name)
                task = make_task(processes=2, gradient_accumulation=1, **COMMON | options)
                prepared = prepare_run(task, job)
            torch.distributed.barrier()
        summary = fit(prepared, job)
        if torch.distributed.get_rank() == 0:
            result = summary, whole_layers, any(fast_heads), max(gathered)
            (root / name / "result").write_bytes(pickle.dumps(result))
        del gathered[1:]
        whole_layers.clear()
        fast_heads.clear()


@pytest.fixture(scope="module")
def in_two(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    for name, shape in MODELS.items():
        tiny.write_model(root / name, name, **shape)
    write_seeing_model(root / "qwen3_vl", "qwen3_vl")
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, root],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
            cwd=Path(__file__).parents[2],
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return root


def result_weights(folder):
    if (folder / "adapter_model.safetensors").exists():
        return load_file(folder / "adapter_model.safetensors")
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.state_dict() | {"padding": torch.tensor(model.config.pad_token_id or -1)}


def test_the_long_row_takes_a_pass_of_its_own(tiny_llama, tmp_path):
    """Without this, no run below would leave a process idle."""
    prepared = prepare_run(make_task(**COMMON), make_job(tmp_path, tiny_llama, UNEVEN))
    assert prepared.plan.pass_tokens == prepared.plan.longest


@pytest.mark.parametrize("name", RUNS)
def test_two_processes_give_what_one_does(in_two, tmp_path, name):
    model, _, options = RUNS[name]
    job = job_of(name, in_two, tmp_path)
    one = run(make_task(gradient_accumulation=2, **COMMON | options), job)
    two, whole_layers, has_fast_head, most_gathered = pickle.loads((in_two / name / "result").read_bytes())

    assert (two.steps, two.packed, two.replies_checked) == (2, one.packed, one.replies_checked)
    assert has_fast_head == (
        name not in ("reward", "merged by peft", "qlora", "embeddings", "unpacked", "shared keys", "mamba")
    )
    assert dict(two.losses) == pytest.approx(dict(one.losses), rel=1e-4)
    assert dict(two.held_out_losses) == pytest.approx(dict(one.held_out_losses), rel=1e-4)
    # Adam's first steps are as large for a gradient that is only rounding as for any other.
    torch.testing.assert_close(
        result_weights(in_two / name / "output"), result_weights(job.output), atol=5e-4, rtol=0
    )

    assert (two.sharded, one.sharded) == (name != "copies", False)
    weights = load_file(in_two / model / "model.safetensors")
    in_layers = sum(weight.nbytes for key, weight in weights.items() if ".layers." in key)
    if name == "qlora":
        in_layers -= sum(
            weight.nbytes * 7 / 8 for key, weight in weights.items() if key.endswith("proj.weight")
        )
    assert one.weight_bytes - two.weight_bytes == pytest.approx(in_layers / 2 if two.sharded else 0, rel=0.02)
    assert set(whole_layers) == ({1} if two.sharded else set())
    if model == "llama" and name not in ("dora", "continued"):
        assert most_gathered < in_layers / MODELS[model]["num_hidden_layers"] / 2


if __name__ == "__main__":
    train_as_a_rank(Path(sys.argv[1]))
