import time

import pytest

from modelyard.control import submitting
from modelyard.control.actions import cancel
from modelyard.control.changes import apply_all
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.reporting import SILENT
from modelyard.installation.spec import spec_of
from modelyard.registry.records import Status
from orchestration.launch import Launch
from tests.homes import write_chats
from tests.records import record_stage

SPEC = {"name": "bot", "base_model": "org/base", "dataset": "chats.jsonl"}


@pytest.fixture
def later(yard, monkeypatch):
    """Does a finder's changes as if some seconds had passed, and returns all ids."""
    now = time.time

    def later(find, seconds=10):
        with monkeypatch.context() as clock:
            clock.setattr(time, "time", lambda: now() + seconds)
            due = list(find(yard))
        assert apply_all(due, SILENT) == []
        return [submission.id for submission in yard.submissions.find()]

    return later


@pytest.fixture
def deploy(yard, tmp_path):
    write_chats(tmp_path / "chats.jsonl")

    def deploy(status=Status.DEPLOYED, **fields):
        created = submit(yard, Document(SPEC | fields, "spec"), "test", folder=tmp_path)
        return [yard.statuses.move(each, status, "test", "") for each in created]

    return deploy


def test_a_spec_in_the_inbox_is_submitted_once_it_is_whole_and_only_once(yard, later):
    spec = yard.home.folder("inbox") / "bot.yaml"
    spec.write_text("name: bot\nbase_model: org/base\n")
    assert later(submitting.inbox_specs, seconds=-10) == []
    assert later(submitting.inbox_specs) == ["bot-v1"]

    spec.with_name("bot.yaml.receipt").unlink()  # as after a crash before the receipt was written
    assert later(submitting.inbox_specs) == ["bot-v1"]
    assert spec.with_name("bot.yaml.receipt").read_text() == "submitted as bot-v1\n"


def test_a_wrong_spec_in_the_inbox_gets_its_error_and_holds_up_no_other(yard, later):
    inbox = yard.home.folder("inbox")
    (inbox / "a.yaml").write_text("name: bad\nbase_modle: org/base\n")
    (inbox / "b.yml").write_text("name: good\nbase_model: org/base\n")
    assert later(submitting.inbox_specs) == ["good-v1"]
    assert "Did you mean 'base_model'?" in (inbox / "a.yaml.receipt").read_text()


def test_a_changed_dataset_makes_one_new_version(yard, deploy, later, tmp_path):
    [first] = deploy(resubmit={"on_change": True})
    assert later(submitting.stale_versions) == ["bot-v1"]
    write_chats(tmp_path / "chats.jsonl", "Another answer.")
    assert later(submitting.stale_versions) == ["bot-v1", "bot-v2"]

    second = yard.statuses.move(yard.submissions.get("bot-v2"), Status.FAILED, "test", "")
    assert second.sources != first.sources
    assert later(submitting.stale_versions) == ["bot-v1", "bot-v2"]


def test_a_cron_schedule_makes_a_new_version_when_it_is_due(deploy, later):
    deploy(resubmit={"cron": "0 3 * * 1"})
    assert later(submitting.stale_versions, seconds=-10) == ["bot-v1"]
    assert later(submitting.stale_versions, seconds=8 * 86_400) == ["bot-v1", "bot-v2"]


@pytest.mark.parametrize(
    ("accuracies", "winner"),
    [((0.8, 0.7, 0.75), "bot-v1"), ((0.8, 0.79, 0.75), "bot-v2"), ((0.7, 0.7, 0.72), "bot-v3")],
    ids=["accuracy beats loss", "one reply is luck", "two replies are not"],
)
def test_accuracy_chooses_a_sweeps_winner(yard, deploy, later, accuracies, winner):
    members = deploy(Status.TRAINED, sweep={"training.seed": [1, 2, 3], "deploy_best": True})
    for member, loss, accuracy in zip(members, (2.0, 1.0, 3.0), accuracies, strict=True):
        scores = {"held_out_loss_after": loss, "held_out_accuracy": accuracy, "held_out_replies": 100}
        record_stage(yard, member, "adapter", **scores)
    later(submitting.finished_sweeps)

    [best] = yard.submissions.find(Status.PENDING)
    assert best.id == winner
    assert "% of 100 replies" in best.reason


def test_the_best_of_a_finished_sweep_is_deployed_once(yard, deploy, later):
    members = deploy(Status.TRAINED, sweep={"training.seed": [1, 2, 3], "deploy_best": True})
    for member, loss in zip(members, (2.0, 1.0, 3.0), strict=True):
        record_stage(yard, member, "adapter", held_out_loss_after=loss)
    later(submitting.finished_sweeps)

    [best] = yard.submissions.find(Status.PENDING)
    assert (best.id, best.until) == ("bot-v2", "endpoint")
    yard.statuses.move(best, Status.FAILED, "test", "")
    assert list(submitting.finished_sweeps(yard)) == []


@pytest.mark.parametrize(("interrupted", "deployments"), [(True, 0), (False, 1)])
def test_interrupting_a_sweep_deploys_nothing_but_cancelling_one_member_does(yard, interrupted, deployments):
    spec = SPEC | {
        "dataset": "s3://data/chats.jsonl",
        "sweep": {"training.seed": [1, 2], "deploy_best": True},
    }
    finished, running = members = submit(yard, Document(spec, "spec"), "test")
    record_stage(yard, finished, "adapter", held_out_loss_after=1.0)
    yard.statuses.move(finished, Status.TRAINED, "test", "")
    if interrupted:
        Launch(yard, members).cancel("ann")
    else:
        cancel(yard, running.id, "ann")
    assert len(list(submitting.finished_sweeps(yard))) == deployments


def test_a_sweep_is_resubmitted_whole(yard, deploy, later):
    deploy(
        Status.TRAINED, sweep={"training.seed": [1, 2], "deploy_best": True}, resubmit={"cron": "0 3 * * 1"}
    )
    later(submitting.stale_versions, seconds=8 * 86_400)
    again = yard.submissions.find(sweep="bot-v3")
    assert [(spec_of(each).training.seed, spec_of(each).sweep.deploy_best) for each in again] == [
        (1, True),
        (2, True),
    ]


def test_a_challenger_does_not_end_its_parents_schedule(yard, deploy, later):
    deploy(resubmit={"cron": "0 3 * * 1"})
    challenger = Document({"from": "bot-v1", "resubmit": {"cron": None}}, "spec")
    submit(yard, challenger, "flywheel", request_key="flywheel:ring:7")
    later(submitting.stale_versions, seconds=8 * 86_400)
    assert spec_of(yard.submissions.get("bot-v3")).from_ == "bot-v1"
