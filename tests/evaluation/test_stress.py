import threading

import pytest

from modelyard.core.errors import CancelledError
from modelyard.core.reporting import Reporter
from modelyard.evaluation.config import StressConfig
from modelyard.evaluation.load_tests import judge_latencies, run_stress

LATENCIES = [2.6364426612854004, 3.333080530166626, 2.6845645904541016, 2.950873851776123, 4.236212491989136]


def test_percentiles_interpolate():
    report = judge_latencies(LATENCIES, [], StressConfig())
    assert list(report.percentiles) == [f"p{rank}" for rank in (5, *range(10, 100, 10), 95, 99)]
    figures = [report.mean, *(report.percentiles[name] for name in ("p5", "p60", "p99"))]
    assert figures == pytest.approx([3.168235, 2.646067, 3.103757, 4.200087], abs=1e-6)


def test_a_latency_limit_fails_a_slow_model():
    assert judge_latencies(LATENCIES, [], StressConfig(max_p95_seconds=4.1)).passed
    report = judge_latencies(LATENCIES, [], StressConfig(max_p95_seconds=4))
    assert not report.passed
    assert "4.06 s" in report.reason


@pytest.mark.slow
def test_a_random_models_gibberish_passes(endpoint):
    report = run_stress(endpoint.model, StressConfig())
    assert (report.passed, report.requests, report.failures) == (True, 8, 0)


def test_requests_are_concurrent(scripted):
    together = threading.Barrier(4, timeout=30)
    assert run_stress(scripted(lambda _: str(together.wait())).model, StressConfig()).passed


@pytest.mark.parametrize(
    ("answer", "cause"), [(500, "answered 500: No."), (b"<html>", "not in OpenAI's format")]
)
def test_a_broken_endpoint_fails_at_once_with_the_cause(scripted, answer, cause):
    report = run_stress(scripted(lambda _: answer).model, StressConfig(requests=100))
    assert (report.passed, report.requests, report.failures, report.mean) == (False, 1, 1, None)
    assert cause in report.reason


@pytest.mark.parametrize(("allowed", "passed"), [(1, False), (2, True)])
def test_some_failures_can_be_allowed(scripted, allowed, passed):
    server = scripted(lambda body: 500 if body["messages"][0]["role"] == "system" else "")
    report = run_stress(server.model, StressConfig(max_failures=allowed))
    assert (report.passed, report.failures) == (passed, 2)


def test_an_endpoint_that_has_gone_fails(scripted):
    server = scripted(str)
    server.shutdown()
    server.server_close()
    assert "cannot be reached" in run_stress(server.model, StressConfig()).reason


def test_a_hung_endpoint_times_out_and_does_not_delay_a_cancel(scripted):
    class Cancelling(Reporter):
        def progress(self, activity, done, total, **figures):
            if server.bodies:
                raise CancelledError

    release = threading.Event()
    server = scripted(lambda _: str(release.wait(60)))
    try:
        with pytest.raises(CancelledError):
            run_stress(server.model, StressConfig(), Cancelling())
        assert "no answer in 0.2 s" in run_stress(server.model, StressConfig(timeout_seconds=0.2)).reason
    finally:
        release.set()
