import json
import threading

import pytest
from PIL import Image

from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.evaluation.config import ProfileConfig
from modelyard.evaluation.load_tests import run_profile, throughput_at
from modelyard.evaluation.reports import Level, ProfileReport

SMALL = {"input_tokens": 20, "output_tokens": 6, "concurrency": [4, 1, 2]}
STREAM = (
    "".join(
        f"data: {json.dumps(event, ensure_ascii=False)}\n\n"
        for event in ({"choices": [{"text": "a\u2028b"}]}, {"choices": [], "usage": {"completion_tokens": 6}})
    ).encode()
    + b"data: [DONE]\n\n"
)


def levels(*points):
    unused = dict.fromkeys(("concurrency", "requests", "tokens_per_second", "p50", "p90"), 1)
    return [Level(throughput=rate, mean=mean, time_to_first_token=0, **unused) for rate, mean in points]


@pytest.mark.parametrize(("target", "expected"), [(0.5, None), (1, 1), (3.7, 1.925), (9, 2)])
def test_throughput_is_interpolated_and_never_extrapolated(target, expected):
    assert throughput_at(levels((1, 1), (1.5, 2), (2, 4)), target) == pytest.approx(expected)


@pytest.mark.slow
def test_a_real_endpoint_is_swept_at_the_set_lengths(endpoint, tmp_path):
    report = run_profile(endpoint.model, ProfileConfig(**SMALL, target_seconds=600), tmp_path)

    assert [(level.concurrency, level.requests) for level in report.levels] == [(1, 2), (2, 4), (4, 8)]
    for level in report.levels:
        assert level.tokens_per_second == pytest.approx(6 * level.throughput)
        assert 0 < level.time_to_first_token < level.mean
        assert level.p50 <= level.p90
    assert ProfileReport.read(tmp_path / "profile.json") == report
    with Image.open(tmp_path / "profile.png") as picture:
        assert picture.width > 500


def test_the_sweep_stops_past_the_target_and_no_prompt_can_be_cached(scripted, tmp_path):
    server = scripted(lambda _: STREAM)
    report = run_profile(server.model, ProfileConfig(**SMALL, target_seconds=1e-6), tmp_path)
    assert (len(report.levels), report.throughput_at_target) == (1, None)
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 3
    assert {(len(body["prompt"]), body["cache_prompt"]) for body in server.bodies} == {(20, False)}


def test_overload_ends_the_sweep_with_what_it_has(scripted, tmp_path):
    server = scripted(lambda _: STREAM if len(server.bodies) <= 3 else 429)
    report = run_profile(server.model, ProfileConfig(**SMALL, target_seconds=600), tmp_path)
    assert (len(report.levels), "overloaded" in report.reason) == (1, True)


def test_the_deadline_ends_a_sweep_that_hangs(scripted, tmp_path):
    release = threading.Event()
    server = scripted(lambda _: release.wait(60) and STREAM)
    try:
        with pytest.raises(ModelyardError, match=r"deadline of 0\.3 s"):
            run_profile(server.model, ProfileConfig(deadline_seconds=0.3), tmp_path)
    finally:
        release.set()


def test_a_reply_that_breaks_off_is_not_counted_as_a_fast_one(scripted, tmp_path):
    with pytest.raises(TransientError, match="ended its stream early"):
        run_profile(scripted(lambda _: STREAM[:45]).model, ProfileConfig(), tmp_path)


@pytest.mark.slow
def test_a_prompt_beyond_the_context_names_the_field(endpoint, tmp_path):
    with pytest.raises(InputError, match=r"Lower profile\.input_tokens"):
        run_profile(endpoint.model, ProfileConfig(input_tokens=5000), tmp_path)
