"""Loads a base model, puts an adapter on it, and saves the result."""

import copy
import re
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints import tensors
from modelyard.checkpoints.files import weight_files
from modelyard.checkpoints.inspection import inspect_model
from modelyard.checkpoints.loading import merge_with_peft
from modelyard.checkpoints.merging import NeedsPeftError, four_bits, merge, rounded
from modelyard.core.errors import InputError
from modelyard.core.schema import Trust, suggest
from modelyard.core.worker_protocol import Job
from modelyard.training.config import TrainingConfig, TrainTask
from modelyard.training.plan import ModelShape
from modelyard.training.preparation import PreparedRun
from modelyard.training.sharding import adding_adapter, join_layers, loading_in_shards

_SCORE_HEADS = ("score.", "classifier.")
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")

_SMALL_MODEL_PARAMETERS = 1e9


# Choosing what an adapter trains: which layers get LoRA, and which rows of the embeddings and the head.


def _token_tables(base: PreTrainedModel) -> dict[str, Any]:
    """The embeddings and then the output head, if there is one, by name."""
    names = {module: name for name, module in base.named_modules()}
    return {
        names[table]: table for table in (base.get_input_embeddings(), base.get_output_embeddings()) if table
    }


def _lora_config(
    base: PreTrainedModel, shape: ModelShape, config: TrainingConfig, token_ids: list[int]
) -> LoraConfig:
    tables, prefix = _token_tables(base), _text_prefix(base)
    tied = len(tables) == 2 and len({id(table.weight) for table in tables.values()}) == 1
    linear = {
        name: module
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and name.startswith(prefix)
        and name not in tables
        and not f"{name}.".startswith(_SCORE_HEADS)
    }
    experts = shape.expert_layers if config.can_adapt_experts else []
    for target in config.target_modules or []:
        if target in shape.expert_layers and not experts:
            raise InputError(
                f"training.target_modules: '{target}' is in this model's experts, which take neither "
                "lora_dropout nor DoRA. Leave out one or the other."
            )
        # PEFT silently ignores a misspelt name if any other name matches.
        if target not in experts and not any(f".{name}".endswith(f".{target}") for name in linear):
            choices = sorted({name.rpartition(".")[2] for name in linear} | set(experts))
            is_table = any(name.endswith(target) for name in tables)
            fix = "Set train_embeddings: true to train it." if is_table else suggest(target, choices)
            raise InputError(f"training.target_modules: '{target}' is not a layer to adapt. {fix}")
    default: str | list[str] = "all-linear"
    if shape.expert_parameters:
        # PEFT's "all-linear" includes the routers, and a bare `down_proj` would also match the experts' layers.
        layers = {".".join(name.split(".")[-2:]) for name in linear if not _ROUTER.search(name)}
        default = [*layers, *experts]
    token_rows = dict.fromkeys(list(tables)[:1] if tied else tables, token_ids)
    return LoraConfig(
        task_type="SEQ_CLS" if config.traits.scores else "CAUSAL_LM",
        r=config.effective_rank,
        lora_alpha=config.lora_alpha or 2 * config.effective_rank,
        lora_dropout=config.lora_dropout,
        use_dora=config.lora_type == "dora",
        target_modules=config.target_modules or default,
        exclude_modules=f"(?!{re.escape(prefix)}).*" if prefix else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        modules_to_save=[name.rpartition(".")[2] for name in tables] if config.train_embeddings else None,
        trainable_token_indices=token_rows if token_ids and not config.train_embeddings else None,
        ensure_weight_tying=tied and config.train_embeddings,
    )


def _text_prefix(base: PreTrainedModel) -> str:
    """The prefix of the language model's layer names in a multimodal model, or "" in a text-only one."""
    if base.config.get_text_config() is base.config:
        return ""
    decoder = base.get_decoder()
    return next((f"{name}." for name, module in base.named_modules() if name and module is decoder), "")


# Loading and saving.


def load_model(
    prepared: PreparedRun, inputs: Mapping[str, Path], encoder: ChatEncoder, device: torch.device
) -> PeftModel:
    task, config, dtype = prepared.task, prepared.task.training, getattr(torch, prepared.plan.precision)
    options: dict[str, Any] = {"dtype": dtype, "device_map": {"": device}}
    if config.lora_type == "qlora":
        options["quantization_config"] = four_bits(dtype)
    parent = inputs.get("parent_adapter")
    has_dora = LoraConfig.from_pretrained(str(parent)).use_dora if parent else config.lora_type == "dora"
    with loading_in_shards(device, has_dora=has_dora) if prepared.plan.shard else nullcontext():
        base = _load_base(task, inputs["base_model"], encoder, **options)
    for layer in base.modules():
        # Otherwise the first evaluation repacks 4-bit weights for a CPU kernel that passes back no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    if prepared.plan.shard:
        join_layers(base)
    transformers.set_seed(config.seed)
    if parent:
        with adding_adapter(base):
            model = _load_parent(base, parent, config)
    else:
        new_ids = _initialize_new_tokens(
            base, encoder, ChatEncoder.load(inputs["base_model"], task.chat_format)
        )
        settings = _lora_config(base, prepared.shape, config, sorted({*new_ids, *prepared.unlearned}))
        try:
            with adding_adapter(base):
                model = get_peft_model(base, settings)
        except ValueError as error:
            raise InputError(f"training.target_modules does not suit this model: {error}") from None
    # Trained embeddings are float32, which the 16-bit layers after them may not take.
    base.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded.to(dtype))
    return model.eval()


def trained_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """Copy the weights that train into main memory."""
    return {
        name: weight.detach().to("cpu", torch.float32, copy=True)
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def restore_weights(model: torch.nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Put these weights into the model, in float32: 16 bits would round small steps away."""
    for name, weight in model.named_parameters():
        if name in weights:
            weight.data = weights[name].to(weight.device, torch.float32, copy=True)


def save_adapter(model: PeftModel, base_model_name: str | None, folder: Path) -> None:
    if base_model_name:
        model.peft_config["default"].base_model_name_or_path = base_model_name
    # Without `save_embedding_layers`, PEFT would ask the Hub about the base model.
    model.save_pretrained(str(folder), selected_adapters=["default"], save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)


def save_reward_model(
    task: TrainTask, trained: PeftModel, base_folder: Path, adapter: Path, encoder: ChatEncoder, folder: Path
) -> None:
    """Merge the adapter into a fresh copy of the base model, since the trained one may be in 4 or 16 bits."""
    dtype = torch.float32 if trained.num_parameters() < _SMALL_MODEL_PARAMETERS else "auto"
    base = _load_base(task, base_folder, encoder, dtype=dtype)
    for name, layer in trained.get_base_model().named_modules():
        # A QLoRA adapter has learned to make up for the rounding, so it is right only on the rounded weights.
        if getattr(layer, "quant_state", None):
            fresh: Any = base.get_submodule(name.removesuffix(".base_layer"))
            values = dequantize_module_weight(layer)
            fresh.weight.data.copy_(values.T if isinstance(fresh, Conv1D) else values)
    merged = PeftModel.from_pretrained(base, str(adapter), torch_device="cpu").merge_and_unload()
    _set_padding(merged.config, encoder)
    merged.save_pretrained(folder)


def stream_reward_model(
    prepared: PreparedRun, trained: PeftModel, job: Job, adapter: Path, encoder: ChatEncoder
) -> None:
    """Merge the adapter into the base model's files a block at a time, for a model that no one process can hold."""
    base: Any = trained.get_base_model()
    weights = tensors.read_safetensors(*weight_files(job.inputs["base_model"], prepared.task.trust)[1])
    weights.pop(tensors.head_name(weights), None)
    # The base model has no head for scores. The adapter's takes the place of this one.
    weights |= {
        name: tensors.Tensor.of(weight.detach().float().cpu().numpy())
        for saved, weight in base.named_parameters()
        if (name := saved.replace(".original_module", "")) != saved and name.startswith(_SCORE_HEADS)
    }
    in_four_bits = {
        name: layer for name, layer in base.named_modules() if getattr(layer, "quant_state", None)
    }
    if in_four_bits:
        layers = (
            (name.removesuffix(".base_layer"), one.source_cls is Conv1D) for name, one in in_four_bits.items()
        )
        weights = rounded(weights, layers, prepared.plan.precision)
    config = copy.deepcopy(base.config)
    config.architectures = [type(base).__name__]
    config.dtype = (
        "float32" if prepared.shape.parameters < _SMALL_MODEL_PARAMETERS else prepared.plan.precision
    )
    vars(config).pop("quantization_config", None)
    _set_padding(config, encoder)
    if config.dtype == "float32":
        weights = {name: replace(one, dtype="F32", extent=None) for name, one in weights.items()}
    config.save_pretrained(job.output)
    with tempfile.TemporaryDirectory(dir=job.output, prefix=".scratch-") as name:
        try:
            weights, _ = merge(weights, config.to_dict(), adapter)
        except NeedsPeftError:
            weights = _merged_by_peft(weights, config, adapter, Path(name), prepared.task.trust)
        tensors.write_safetensors(weights, job.output / "model.safetensors", job.reporter)


def _merged_by_peft(
    weights: tensors.Weights, config: Any, adapter: Path, scratch: Path, trust: Trust
) -> tensors.Weights:
    """peft reads the model that it merges into from files, so that is written first."""
    unmerged = copy.deepcopy(config)
    unmerged.get_text_config().vocab_size = weights[tensors.embedding_name(weights) or ""].shape[0]
    unmerged.save_pretrained(scratch)
    tensors.write_safetensors(weights, scratch / "model.safetensors")
    return merge_with_peft(scratch, inspect_model(scratch, trust), adapter, scratch)[0]


def _set_padding(config: Any, encoder: ChatEncoder) -> None:
    """transformers scores at the last token that is not the padding token."""
    config.get_text_config().pad_token_id = None if encoder.pad_id in encoder.stop_ids else encoder.pad_id


def _load_base(task: TrainTask, folder: Path, encoder: ChatEncoder, **options: Any) -> PreTrainedModel:
    scores = task.training.traits.scores
    info = inspect_model(folder, task.trust)
    generating = "AutoModelForImageTextToText" if encoder.sight else info.auto_class
    loader = getattr(transformers, "AutoModelForSequenceClassification" if scores else generating)
    try:
        model: PreTrainedModel
        model, report = loader.from_pretrained(
            folder,
            trust_remote_code=info.remote_code,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
            **options | ({"num_labels": 1} if scores else {}),
        )
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"base_model cannot be trained with {task.training.method}: {reason}") from None
    for name in sorted(report["missing_keys"]):
        if not (scores and name.startswith("score.")):
            raise InputError(f"base_model has no weights for {name}. Choose a whole causal language model.")
        # A randomly initialized head would start with strong but meaningless preferences.
        torch.nn.init.zeros_(model.get_parameter(name))
    if encoder.vocabulary_size > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(encoder.vocabulary_size, mean_resizing=False)
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        model.config.get_text_config().output_router_logits = False
    return model  # type: ignore[no-any-return]


def _load_parent(base: PreTrainedModel, folder: Path, config: TrainingConfig) -> PeftModel:
    settings: Any = LoraConfig.from_pretrained(str(folder))
    for field, wanted, present in (
        ("lora_type: dora", config.lora_type == "dora", settings.use_dora),
        ("train_embeddings", config.train_embeddings, settings.modules_to_save),
    ):
        if wanted and not present:
            raise InputError(f"training.continue_from: that adapter was made without {field}. Leave it out.")
    if config.lora_dropout and settings.target_parameters:
        raise InputError(
            "training.lora_dropout: the continued adapter has LoRA on experts, which cannot use dropout. "
            "Leave it out."
        )
    settings.lora_dropout = config.lora_dropout
    renamed = None
    if prefix := _text_prefix(base):
        # Qwen3.5 learns from text without its vision tower, and its layers then have shorter names.
        short, long = r"^model\.layers\.", f"{prefix}layers."
        renamed = {short: long, **(getattr(base, "_checkpoint_conversion_mapping", None) or {})}
        if not isinstance(settings.target_modules, str):
            settings.target_modules = {re.sub(short, long, name) for name in settings.target_modules}
    try:
        model = PeftModel.from_pretrained(
            base, str(folder), config=settings, is_trainable=True, key_mapping=renamed
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"training.continue_from: that adapter does not fit base_model ({str(error)[:200]}). "
            "Give both submissions the same base_model."
        ) from None
    if isinstance(base.get_output_embeddings(), LoraLayer):
        raise InputError(
            "training.continue_from: that adapter has LoRA on the output head, which TRL cannot train. "
            "Merge it into its model, and give the result as base_model."
        )
    return model


@torch.no_grad()
def _initialize_new_tokens(base: PreTrainedModel, encoder: ChatEncoder, original: ChatEncoder) -> list[int]:
    """Initialize each new token as the mean of the tokens that spell it in the original vocabulary. Return their
    ids.
    """
    new_ids = []
    for token_id, token in sorted(encoder.tokenizer.get_added_tokens_decoder().items()):
        if original.tokenizer.id_to_token(token_id) is None:
            new_ids.append(token_id)
            pieces = original.tokenizer.encode(token.content, add_special_tokens=False).ids
            for table in _token_tables(base).values():
                table.weight[token_id] = table.weight[pieces or slice(None)].mean(0)
    return new_ids
