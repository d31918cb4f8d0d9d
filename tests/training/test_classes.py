"""Adapters that are built on others, for labels, through the real assets, with the workers' tasks run in process."""

import pytest

from assets import pipeline
from modelyard.chat.constraints import CONSTRAINTS_FILE, Constraints
from modelyard.checkpoints import task as checkpoints
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.reporting import SILENT
from modelyard.core.worker_protocol import Job
from modelyard.registry.records import StageRecord
from modelyard.stages.step import Step
from modelyard.training import run as training
from modelyard.training.config import TrainTask
from tests import commands, tiny
from tests.labelled import WORDS, labelled
from tests.training.conftest import Recorder


def in_process(step, request, _stopped_key=None):
    yard = step.yard
    module, kind = (
        (training, TrainTask) if request.kind == "train" else (checkpoints, checkpoints.ConvertTask)
    )
    inputs = {name: yard.folders.open(each, SILENT) for name, each in request.inputs.items()}
    output, resume = (yard.home.folder(name, request.key) for name in ("drafts", "resume"))
    summary = module.run(kind.model_validate(request.task), Job(inputs, output, resume, SILENT))
    return yard.store.publish(request.key, output, summary.model_dump(mode="json"))


@pytest.fixture
def build(yard, tmp_path, monkeypatch):
    """Takes a spec as far as its checkpoint, and gives that folder and what the stages said."""
    for module in ("adapter", "checkpoint"):
        monkeypatch.setattr(f"modelyard.stages.{module}.build_in_worker", in_process)
    stages = {
        "base_model": pipeline.base_model,
        "dataset": pipeline.dataset,
        "adapter": pipeline.adapter,
        pipeline.CHECKPOINT.name: pipeline.quantized_checkpoint,
    }

    def build(model, rows=(), **fields):
        if rows:
            (tmp_path / "rows.csv").write_text("\n".join(map(",".join, [("text", "label"), *rows])))
            fields["dataset"] = "rows.csv"
        fields["training"] = {"max_steps": 1, **fields.get("training", {})}
        spec = {"name": "bot", "base_model": str(model), "gate": {"tokens": 32}, **fields}
        [submission] = submit(yard, Document(spec, "spec"), "test", folder=tmp_path)
        reporter, said = Recorder(), []
        reporter.info = said.append
        for name, asset in stages.items():
            made = asset.work(step := Step(yard, submission, reporter))
            yard.journal.record(StageRecord(submission.id, name, 1, made.key, 1, False, made.summary, 0))
        return step.folder_of(made.key), " ".join(said)

    return build


def test_a_chat_model_that_is_trained_further_answers_with_an_old_label_or_a_new_one(build, tiny_llama):
    options = {"engine": "transformers", "quantization": "none"}
    _, said = build(tiny_llama, [(f"Case {n}", "ab"[n % 2]) for n in range(12)], **options)
    assert "closed set of 2 labels" in said

    rows = [(f"Case {n}", "bc"[n % 2]) for n in range(12)]
    checkpoint, _ = build(tiny_llama, rows, training={"continue_from": "bot-v1"}, **options)

    learned = Constraints.read(checkpoint / CONSTRAINTS_FILE)
    assert (learned.labels, learned.only_labels) == (["a", "b", "c"], True)


def test_a_classifier_that_was_exported_is_served_again_from_its_folder(build, tmp_path):
    encoder = tiny.write_encoder(tmp_path / "encoder", WORDS)
    first, said = build(encoder, list(labelled(40)), quantization="none")
    assert "closed set" not in said
    commands.run("export", "bot-v1", tmp_path / "out", "--format", "adapter")

    again, _ = build(encoder, adapter="out", quantization="none")

    assert again != first
    for name in ("model.onnx", "classifier_config.json"):
        assert (again / name).read_bytes() == (first / name).read_bytes()
