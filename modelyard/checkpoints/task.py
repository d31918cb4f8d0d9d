"""The worker task behind `quantized_checkpoint`: convert, measure, and keep the right profile."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import Field

from modelyard.chat.config import ChatFormat
from modelyard.chat.constraints import CONSTRAINTS_FILE, ConstraintReport
from modelyard.checkpoints.config import (
    Checkpoint,
    Engine,
    GateLimits,
    GateReport,
    Precision,
    Quantization,
    VllmProgram,
    target_hardware,
)
from modelyard.core.schema import Section, Trust
from modelyard.core.worker_protocol import Job


class ConvertTask(Section):
    quantization: Quantization = "q8"
    engine: Engine = "auto"
    gate: GateLimits = Field(default_factory=GateLimits)
    chat_format: ChatFormat = Field(default_factory=ChatFormat)
    trust: Trust = Field(default_factory=Trust)
    hardware: str | None = None
    """The target hardware in the artifact's key. If it is None, the worker's own hardware is the target."""
    qlora: Precision | None = None
    """The precision that a QLoRA adapter was trained in, for stored adapters that have no qlora.json."""
    vllm: VllmProgram = Field(default_factory=VllmProgram)
    """What the gate runs a vLLM checkpoint with."""
    base: str | None = None
    """The key of the input `base_checkpoint`, if the adapter is to run on that unmerged."""
    constrain: Literal["replies", "classes"] | None = None
    """Learn constraints from the input `dataset`. With `classes`, only the labels saved with the adapter count."""
    sees: bool = False
    """Whether a model without an adapter keeps its vision tower. An adapter knows by itself whether it sees."""


class ConvertSummary(Section):
    checkpoint: Checkpoint
    gate: GateReport
    hardware: str
    parameters: int
    source_bytes: int
    """The size of the base model's weights."""
    notes: list[str]
    """What the user should know; each was also reported as a warning."""
    constraints: ConstraintReport | None = None


def run(task: ConvertTask, job: Job) -> ConvertSummary:
    """Convert and measure. A checkpoint that fails the gate is still written, and the summary says so."""
    from modelyard.checkpoints.inspection import inspect_model

    is_classifier = inspect_model(job.inputs["base_model"], task.trust).is_encoder
    with tempfile.TemporaryDirectory(dir=job.output, prefix=".scratch-") as scratch:
        summary = (_convert_classifier if is_classifier else _convert_chat_model)(task, job, Path(scratch))
    job.reporter.info(summary.gate.message)
    return summary


def _convert_classifier(task: ConvertTask, job: Job, scratch: Path) -> ConvertSummary:
    from modelyard.checkpoints.onnx_export import ClassifierConverter, ClassifierGate

    converter = ClassifierConverter(
        job.inputs["base_model"], job.inputs["adapter"], scratch, task.trust, job.reporter
    )
    gate = ClassifierGate(converter, task.gate, job.inputs.get("dataset"), job.reporter)
    checkpoint, report = gate.select(task.quantization, job.output, scratch)
    return ConvertSummary(
        checkpoint=checkpoint,
        gate=report,
        hardware=target_hardware("auto"),
        parameters=converter.info.parameters,
        source_bytes=converter.info.size_bytes,
        notes=converter.notes,
    )


def _convert_chat_model(task: ConvertTask, job: Job, scratch: Path) -> ConvertSummary:
    from modelyard.checkpoints.constraining import learn_constraints
    from modelyard.checkpoints.conversion import Converter, UnmergedConverter
    from modelyard.checkpoints.gate import Gate

    kind: Callable[..., Converter] = (
        partial(UnmergedConverter, job.inputs["base_checkpoint"], task.base) if task.base else Converter
    )
    converter = kind(
        job.inputs["base_model"],
        job.inputs.get("adapter"),
        scratch,
        task.engine,
        task.chat_format,
        task.trust,
        job.reporter,
        task.hardware,
        qlora=task.qlora,
        dataset=job.inputs.get("dataset"),
        text_only=not (task.sees or "adapter" in job.inputs),
    )
    # This comes first, since the gate unloads the model that both of them run.
    learned = task.constrain and learn_constraints(
        converter, job.inputs["dataset"], job.reporter, only_classes=task.constrain == "classes"
    )
    if learned:
        learned[0].write(job.output / CONSTRAINTS_FILE)
    gate = Gate(converter, task.gate, job.inputs.get("dataset"), job.reporter, task.vllm)
    checkpoint, report = gate.select(task.quantization, job.output, scratch)
    if (
        task.engine == "auto"
        and checkpoint.sees
        and checkpoint.engine == "llama.cpp"
        and report.differs_unquantized
    ):
        converter.note(
            f"llama.cpp does not see as this model does ({report.figures()}), so the slower transformers engine "
            "serves it."
        )
        for file in job.output.glob("*.gguf"):
            file.unlink()
        converter.engine = "transformers"
        checkpoint, report = gate.select("none", job.output, Path(tempfile.mkdtemp(dir=scratch)))
    return ConvertSummary(
        checkpoint=checkpoint,
        gate=report,
        hardware=converter.hardware,
        parameters=converter.info.parameters,
        source_bytes=converter.info.size_bytes,
        notes=converter.notes,
        constraints=learned[1] if learned else None,
    )
