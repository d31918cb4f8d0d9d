"""Builds a checkpoint: a worker merges the adapter, quantizes the model and runs the quality gate on the result."""

from typing import Any, Literal

from modelyard.backends.interfaces import WorkRequest
from modelyard.chat.config import ChatFormat
from modelyard.checkpoints.config import GateLimits, Precision, VllmProgram, target_hardware
from modelyard.checkpoints.inspection import check_memory
from modelyard.checkpoints.task import ConvertTask
from modelyard.core.hardware import usable_memory
from modelyard.installation.spec import WeightsSpec
from modelyard.installation.stages import ADAPTER, BASE_MODEL, CHECKPOINT, DATASET, Records, training_of
from modelyard.registry.records import SERVING
from modelyard.stages.step import Product, Step, model_input
from modelyard.stages.workers import build_in_worker
from modelyard.store.manifest import Manifest
from modelyard.store.sources.models import FolderReference
from modelyard.training.plan import guess_device

_DISK_PER_SOURCE_BYTE = 1.2
_NO_ADAPTERS = "the transformers engine serves only merged models"


class Conversion:
    """The conversion of a fine-tuned model, or of its base model. Its key is known before any work."""

    def __init__(self, step: Step, *, fine_tuned: bool = True, **changes: Any) -> None:
        """`changes` override the fields of the task that would otherwise come from the spec."""
        spec = step.weights_spec
        serving = step.yard.settings.serving.profile(step.yard.serving_profile(step.submission))
        self._step = step
        self._inputs = {
            stage.name: step.key_of(stage) if fine_tuned else None for stage in (ADAPTER, DATASET)
        }
        self._task = ConvertTask(
            quantization=spec.quantization,
            engine=spec.engine,
            gate=spec.gate,
            chat_format=spec.chat_format,
            trust=step.yard.settings.trust,
            hardware=(spec.engine == "vllm" and serving.hardware) or target_hardware(spec.engine),
            qlora=trained_in_four_bits(spec, step.yard.journal.stages(step.submission.id))
            if fine_tuned
            else None,
            constrain=_constraining(step) if fine_tuned else None,
            sees=fine_tuned and not step.key_of(ADAPTER) and step.result_of(BASE_MODEL).sees,
        ).model_copy(update=changes)
        if self._task.base:
            self._inputs["base_checkpoint"] = self._task.base
        self.key = CHECKPOINT.key(
            model=step.key_of(BASE_MODEL), inputs=self._inputs, task=self._task.model_dump(exclude={"trust"})
        )

    def obtain(self) -> Product:
        return self._step.obtain(self.key, self._build)

    def _build(self) -> Manifest:
        step = self._step
        inputs: dict[str, FolderReference] = {
            name: step.manifest_of(key) for name, key in self._inputs.items() if key
        }
        inputs["base_model"] = model_input(step, step.weights_spec.base_model).reference
        model = step.result_of(BASE_MODEL)
        # Pickled weights are first rewritten as safetensors.
        disk_bytes = int(model.size_bytes * (_DISK_PER_SOURCE_BYTE + (model.weight_format == "pickle")))
        task = self._task.model_copy(
            update={"vllm": _gate_vllm(step)} if step.weights_spec.engine == "vllm" else {}
        )
        return build_in_worker(
            step, WorkRequest(self.key, "convert", task.model_dump(mode="json"), inputs, disk_bytes)
        )


def _constraining(step: Step) -> Literal["replies", "classes"] | None:
    spec = step.weights_spec
    if not (spec.constrain and spec.dataset):
        return None
    data = step.result_of(DATASET)
    if data.kind != "chat" or not data.exact_share:
        return None
    # An adapter that was trained further also knows labels and keys that its latest rows may lack.
    if spec.continues_from or spec.adapter:
        return "classes" if data.layout == "classification" else None
    return "replies"


def _gate_vllm(step: Step) -> VllmProgram:
    """The vLLM that the gate runs: the compute profile's, else a local serving profile's, else the settings'.

    The serving profile's counts only if both the worker and the endpoint run on this machine.
    """
    settings = step.yard.settings
    compute = settings.compute.profile(step.compute_profile)
    serving = settings.serving.profile(step.yard.serving_profile(step.submission))
    beside = [serving] if compute.is_local and serving.is_local else []
    return VllmProgram.first_of(compute, *beside, settings.serving)


def trained_in_four_bits(spec: WeightsSpec, recorded: Records) -> Precision | None:
    """The precision of the submission's adapter, if it was trained here by QLoRA."""
    training = training_of(recorded)
    return training.precision if training and spec.training.lora_type == "qlora" else None


def check_gate_fits(step: Step) -> None:
    """Refuse, before training, a model that the gate could not hold in this machine's memory."""
    if not step.computes_here or step.submission.until == "adapter":
        return
    spec, device = step.weights_spec, guess_device()
    on_cards = device.memory * device.count if device.kind == "cuda" else 0
    check_memory(step.result_of(BASE_MODEL), spec.quantization, spec.engine, usable_memory() + on_cards)


def checkpoint_in_use(step: Step) -> Product | None:
    """The checkpoint that a live model runs on, if it is intact. A model that is redeployed is converted again."""
    if step.submission.status in SERVING and (kept := step.kept(CHECKPOINT)):
        base = CHECKPOINT.parse(kept.summary).checkpoint.base
        return kept if base is None or step.yard.store.find(base) else None
    return None


def shared_base(step: Step) -> str | None:
    """The key of the base checkpoint that the adapter will run on. If it cannot share one, warn why and return None."""
    if not (obstacle := _sharing_obstacle(step)):
        # Members share the base only if its key is the same, so this spec's chat format and gate limits
        # stay out of it. Each member must still pass its own gate.
        base = Conversion(step, fine_tuned=False, chat_format=ChatFormat(), gate=GateLimits()).obtain()
        if CHECKPOINT.parse(base.summary).checkpoint.engine != "transformers":
            return base.key
        obstacle = _NO_ADAPTERS
    step.reporter.warn(
        f"{step.submission.id} cannot share its base, and gets an engine of its own: {obstacle}."
    )
    return None


def _sharing_obstacle(step: Step) -> str | None:
    from modelyard.checkpoints.conversion import sharing_obstacle

    if not (adapter := step.key_of(ADAPTER)):
        return "it has no adapter"
    if step.weights_spec.engine == "transformers":
        return _NO_ADAPTERS
    if step.weights_spec.resolution:
        return "it sees pictures, and a shared base has no vision tower"
    obstacle = sharing_obstacle(step.folder_of(adapter), step.result_of(BASE_MODEL).architecture)
    return obstacle and f"its adapter {obstacle}"
