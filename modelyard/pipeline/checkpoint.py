"""Merges and quantizes, and puts the result through the gate."""

from dataclasses import replace

from modelyard.checkpoints.hardware import target_hardware
from modelyard.checkpoints.task import ConvertTask
from modelyard.compute.interface import Order
from modelyard.pipeline.inputs import model_folder
from modelyard.pipeline.step import Product, Step
from modelyard.pipeline.workers import build_in_worker
from modelyard.store.manifest import Manifest, artifact_key

CODE_VERSION = "1"


class Conversion:
    """Of the fine-tuned model, or of its base model as it is. The key is known before any work."""

    def __init__(self, step: Step, *, fine_tuned: bool = True) -> None:
        spec = step.submission.spec
        self._step = step
        self._inputs = {
            name: step.upstream(name).key if fine_tuned else None for name in ("adapter", "dataset")
        }
        self._task = ConvertTask(
            quantization=spec.quantization,
            engine=spec.engine,
            gate=spec.gate,
            chat_format=spec.chat_format,
            trust=step.yard.settings.trust,
            hardware=target_hardware(spec.engine),
        )
        self.key = artifact_key(
            "quantized_checkpoint",
            CODE_VERSION,
            model=step.upstream("base_model").key,
            inputs=self._inputs,
            task=self._task.model_dump(exclude={"trust"}),
        )

    def obtain(self) -> Product:
        return self._step.obtain(self.key, self._build)

    def _build(self) -> Manifest:
        step = self._step
        inputs = {name: step.folder_of(key) for name, key in self._inputs.items() if key}
        inputs["base_model"] = model_folder(step, step.submission.spec.base_model)
        return build_in_worker(step, Order(self.key, "convert", self._task.model_dump(mode="json"), inputs))


def build_checkpoint(step: Step) -> Product:
    product = Conversion(step).obtain()
    if product.cached:
        for note in product.summary["notes"]:
            step.reporter.warn(note)
    gate = product.summary["gate"]
    return replace(product, refusal=None if gate["passed"] else gate["message"])
