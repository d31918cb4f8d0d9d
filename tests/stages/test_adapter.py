import pytest

from assets.pipeline import adapter, dataset
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.worker_protocol import Job
from modelyard.stages.base_model import fetch_model
from modelyard.stages.step import Step
from modelyard.training.config import LOSS_PICTURE, Losses, TrainTask
from modelyard.training.curves import draw_run
from modelyard.training.run import run
from tests.homes import write_chats
from tests.records import record_stage
from tests.training.conftest import Recorder


@pytest.fixture
def build(yard, tmp_path, monkeypatch):
    """Submit a spec and run its stages up to the adapter, with the worker in this process."""
    write_chats(tmp_path / "chats.jsonl")

    def build(name, base, until="endpoint"):
        def work(step, request, _stopped_key):
            assert request.conversion_follows == (until == "endpoint")
            inputs = {name: yard.folders.open(each, step.reporter) for name, each in request.inputs.items()}
            job = Job(inputs, *(yard.home.folder(kind, request.key) for kind in ("drafts", "resume")))
            summary = run(TrainTask.model_validate(request.task), job)
            return yard.store.publish(request.key, job.output, summary.model_dump(mode="json"))

        monkeypatch.setattr("modelyard.stages.adapter.build_in_worker", work)
        spec = {"name": name, "base_model": str(base), "dataset": "chats.jsonl", "training": {"max_steps": 1}}
        [submission] = submit(yard, Document(spec, "spec.yaml"), "test", folder=tmp_path, until=until)
        step = Step(yard, submission, Recorder(), None)
        for stage, make in (
            ("base_model", lambda step: fetch_model(step, step.spec.base_model, None)),
            ("dataset", dataset.work),
        ):
            product = make(step)
            record_stage(yard, submission, stage, product.key, **product.summary)
        return adapter.work(step), step.reporter.warnings

    return build


def test_a_reused_adapter_names_no_other_submission_and_repeats_its_warnings(build, tiny_llama):
    first, _ = build("first", tiny_llama, until="adapter")
    second, warnings = build("second", tiny_llama)

    assert (second.key, second.cached) == (first.key, True)
    assert second.pictures[LOSS_PICTURE] == draw_run(Losses.model_validate(second.summary, extra="ignore"))
    # One step does not teach a random model to end its replies, and reusing it does not hide that.
    assert any("ends only 0" in warning for warning in warnings)
