"""Tiny models and adapters to convert, and what transformers and peft make of them."""

import copy
import json
import warnings
from statistics import fmean

import torch
import transformers
from safetensors.torch import load_file, save_file

from modelyard.checkpoints.divergence import kl_divergence
from modelyard.checkpoints.passages import Passage
from modelyard.checkpoints.predictions import from_llama_cpp, from_transformers
from tests import tiny

IDS = torch.randint(3, tiny.VOCABULARY, (96,), generator=torch.Generator().manual_seed(0)).tolist()
QWEN3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}


def write_model(folder, model_type="llama", **config):
    """Norms and biases start as ones and zeros, which would hide their being lost or swapped."""
    tiny.write_model(folder, model_type, **config)
    change_weights(folder, lambda name, values: values + 0.2 * torch.randn_like(values) * (values.dim() == 1))
    return folder


def change_weights(folder, change):
    """`change` returns a tensor's new values, or None to drop it."""
    path = folder / "model.safetensors"
    changed = {name: change(name, values.clone()) for name, values in load_file(path).items()}
    save_file(
        {name: values for name, values in changed.items() if values is not None}, path, {"format": "pt"}
    )


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write_adapter(folder, base, *, method="Lora", rows=None, save_embeddings=False, **options):
    """Returns the model with its adapter attached, every trainable value moved as training would."""
    import peft

    model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(
            model, getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **copy.deepcopy(options))
        )
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=save_embeddings)
    return model.eval()


def engine_divergence(model, checkpoint_folder, ids=IDS):
    """Of llama.cpp on the checkpoint from `model`, at late positions, where rope matters."""
    passages = [Passage(ids, 6)]
    expected = from_transformers(model, passages, 100, lambda done: None)
    found = from_llama_cpp(checkpoint_folder / "model.gguf", passages, 70, lambda done: None)
    return fmean(map(kl_divergence, expected, found))
