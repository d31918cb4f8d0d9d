"""Pins a model to a revision, fetches the files that this machine needs, and checks that the spec can use it."""

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.config import EngineName, Head
from modelyard.checkpoints.dequantizing import can_dequantize
from modelyard.checkpoints.files import read_json
from modelyard.checkpoints.gguf_export import obstacle
from modelyard.checkpoints.inspection import check_loadable, inspect_model, is_encoder
from modelyard.core.errors import InputError
from modelyard.installation.spec import WeightsSpec
from modelyard.installation.stages import BASE_MODEL, FetchedModel
from modelyard.serving.engines.sizing import unused_gpu
from modelyard.stages.step import Product, Step, model_input, model_outline, published_model, small_files
from modelyard.store.sources.models import FolderReference
from modelyard.store.sources.remote import PinnedSource

_HEADS = {
    "causal_lm": "a causal language model",
    "sequence_classification": "a sequence-classification model",
}


def check_model(step: Step) -> None:
    """Refuse a base model that the spec cannot use, before any weights are downloaded."""
    reference = published_model(step, step.weights_spec.base_model).reference
    if any(name.endswith(".gguf") for name in reference.files):
        _refuse_fine_tuning(step.weights_spec)
        _check_engine(step, "llama.cpp")
    elif "config.json" in reference.files:
        _check_small_files(step, reference)


def _check_small_files(step: Step, reference: FolderReference) -> None:
    """Refuse a model whose configuration or tokenizer does not suit the spec."""
    spec = step.weights_spec
    folder = small_files(step, reference)
    check_loadable(folder, step.yard.settings.trust, spec.base_model)
    config = read_json(folder / "config.json")
    if is_encoder(config) and not config.get("quantization_config"):
        _check_classifier(spec)
        return
    if spec.is_fine_tuned and can_dequantize(config):
        del config["quantization_config"]
    if config.get("quantization_config"):
        _refuse_fine_tuning(spec)
    if spec.engine == "llama.cpp" and (reason := obstacle(config)):
        raise InputError(
            f"{spec.base_model} cannot be converted for llama.cpp, because {reason}. "
            "Set `engine` to auto, transformers or vllm."
        )
    converts = not (config.get("quantization_config") or obstacle(config))
    _check_engine(step, spec.engine if spec.engine != "auto" else "llama.cpp" if converts else "transformers")
    if isinstance(reference, PinnedSource) and not spec.adapter:  # an adapter may bring the tokenizer
        ChatEncoder.load(folder, spec.chat_format)


def _check_classifier(spec: WeightsSpec) -> None:
    """Refuse a spec that gives a text encoder nothing to learn, or asks for what only a chat model has."""
    if not spec.is_fine_tuned:
        raise InputError(
            f"{spec.base_model} is a text encoder, which has no replies until it learns them. "
            "Give it a `dataset` of texts and labels, or choose a chat model."
        )
    training = spec.training
    unsuited = {
        f"training.method: {training.method}": training.method != "sft",
        "training.lora_type: qlora": training.lora_type == "qlora",
        "training.added_tokens": training.added_tokens,
        "training.train_embeddings": training.train_embeddings,
        "training.gradient_checkpointing": training.gradient_checkpointing,
        "training.processes": (training.processes or 1) > 1,
        "training.nodes": training.nodes > 1,
        "training.shard": training.shard,
        f"engine: {spec.engine}": spec.engine != "auto",
        "template": spec.template != "auto",
        "formatter": spec.formatter,
        "shared_base": spec.shared_base,
        "speculate": spec.speculate,
        "reward_model": spec.reward_model,
    }
    if given := [f"`{name}`" for name, is_set in unsuited.items() if is_set]:
        raise InputError(
            f"{spec.base_model} is a text encoder, so it becomes a classifier, which has no use for "
            f"{', '.join(given)}. Remove that from the spec, or choose a chat model."
        )


def _check_engine(step: Step, engine: EngineName) -> None:
    """Report a missing engine, or one that cannot use the GPU, now instead of after hours of training."""
    yard, submission = step.yard, step.submission
    serving, name = yard.settings.serving, yard.serving_profile(submission)
    if submission.until == "endpoint" and yard.serves_locally(submission):
        warning = unused_gpu(engine, serving.programs(name))
        if warning and serving.profile(name).gpus:
            step.reporter.warn(warning)


def _refuse_fine_tuning(spec: WeightsSpec) -> None:
    if spec.is_fine_tuned:
        raise InputError(
            f"{spec.base_model} is already quantized, and not in MXFP4 or FP8, so it cannot be fine-tuned. "
            "Use the original."
        )


def fetch_model(step: Step, address: str, head: Head | None) -> Product:
    """Fetch and describe a model. The artifact is only a record: the files are in a cache or a snapshot."""
    model = model_input(step, address)
    if "adapter_config.json" in model.files and "config.json" not in model.files:
        raise InputError(
            f"{address} is a PEFT adapter. Give it as `adapter`, with its model as `base_model`."
        )
    with model_outline(step, address) as folder:
        info = inspect_model(folder, step.yard.settings.trust)
    if head and info.head != head and not (head == "causal_lm" and info.is_encoder):
        raise InputError(f"{address} is not {_HEADS[head]}. Choose one that is.")
    fetched = FetchedModel(**info.model_dump(), address=address, revision=model.revision, files=model.files)
    summary = fetched.model_dump(mode="json")
    record = step.obtain_here(BASE_MODEL.key(model=model.identity), lambda *_: summary)
    return Product(record.key, summary, record.cached, str(folder) if folder.exists() else address)
