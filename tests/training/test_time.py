"""The time that is left, a limit on it, and stopping early. The clock moves only when a step is reported."""

from types import SimpleNamespace

import pytest
import torch

from modelyard.core.errors import CancelledError
from modelyard.training.trainers.sft import SFT
from tests.training.conftest import CHATS, Recorder


@pytest.fixture
def rates(monkeypatch):
    """Make each step take ten seconds, and collect its learning rate."""
    seen, step = [], SFT.training_step

    def training_step(trainer, *arguments):
        seen.append(trainer.optimizer.param_groups[0]["lr"])
        return step(trainer, *arguments)

    monkeypatch.setattr(SFT, "training_step", training_step)
    for module in ("fitting", "preparation"):
        clock = SimpleNamespace(monotonic=lambda: 10.0 * len(seen))
        monkeypatch.setattr(f"modelyard.training.{module}.time", clock)
    return seen


def progress(result):
    steps = (event for event in result.reporter.events if event[0] == "training")
    return [(done, total, figures["seconds_left"]) for _, done, total, figures in steps]


class AtStep(Recorder):
    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def progress(self, activity, done, total, **figures):
        super().progress(activity, done, total, **figures)
        if (activity, done) == ("training", self.step):
            self.action()


def test_a_run_that_would_take_too_long_completes_its_schedule_in_fewer_steps(train, rates):
    result = train(CHATS, CHATS[:2], max_steps=100, max_minutes=0.9)
    assert progress(result) == [(1, 5, 40), (2, 5, 30), (3, 5, 20), (4, 5, 10), (5, 5, 0)]
    assert rates == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
    assert (result.summary.steps, result.summary.kept_step, result.summary.stopped) == (5, 5, False)
    assert any(
        "5 of its 100 steps, because training.max_minutes" in text for text in result.reporter.warnings
    )


def test_a_run_with_time_enough_is_the_run_without_a_limit(train, rates):
    limited, free = (train(CHATS, max_steps=4, max_minutes=minutes) for minutes in (1, None))
    torch.testing.assert_close(limited.weights, free.weights, atol=0, rtol=0)
    assert progress(free) == [(1, 4, 30), (2, 4, 20), (3, 4, 10), (4, 4, 0)]
    assert limited.summary.cut_short is None


def test_a_resumed_run_has_only_the_time_that_was_left(train, rates, tmp_path):
    def cancel():
        raise CancelledError

    options = {"max_steps": 100, "max_minutes": 0.9, "folder": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(CancelledError):
        train(CHATS, reporter=AtStep(3, cancel), **options)
    assert train(CHATS, **options).summary.steps == 5
    assert rates[3:] == pytest.approx([0.006, 0.004, 0.002])


def test_a_stopped_run_keeps_its_weights_and_measures_them(train, tmp_path):
    reporter, options = AtStep(2, (tmp_path / "stop").touch), {"scheduler": "constant"}
    stopped = train(CHATS, CHATS[:2], max_steps=100, folder=tmp_path, reporter=reporter, **options)
    short = train(CHATS, CHATS[:2], max_steps=3, **options)
    torch.testing.assert_close(stopped.weights, short.weights)
    assert (stopped.summary.stopped, stopped.summary.held_out) == (True, short.summary.held_out)
