"""Load tests of an endpoint: the stress check that a new one must pass, and its throughput and latency profile."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from modelyard.chat.messages import Message
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.evaluation.config import ProfileConfig, StressConfig
from modelyard.evaluation.reports import Level, ProfileReport, StressReport, percentile
from modelyard.evaluation.workers import run_each
from modelyard.serving.client import COMPLETIONS, Cause, Model, ModelError, RefusedError

_PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)

# The stress check's chats. They are short, so that it is quick, and have the shapes that tend to break templates.
_STRESS_CHATS: list[list[Message]] = [
    [{"role": "user", "content": "Who are you?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}],
    [
        {"role": "user", "content": "Hi!"},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "What is 2 + 2?"},
    ],
    [{"role": "user", "content": "Café 你好 🙂"}],
]

_STRESS_TOKENS = 8

PICTURE_FILE = "profile.png"
_REPORT_FILE = "profile.json"
# The tokens of the profile's prompts. Every vocabulary has these ids, and in a byte-level one they are letters and
# digits.
_PROMPT_IDS = range(40, 100)


# The stress check. It tests that a new endpoint answers real requests, and ignores what the answers say.


def run_stress(model: Model, config: StressConfig, reporter: Reporter = SILENT) -> StressReport:
    """Send the check's requests. A model that fails or cannot be reached gives a failed report, not an exception."""
    # A hosted model that reasons answers 400 to a limit that leaves it no room to.
    limit = config.max_output_tokens or (_STRESS_TOKENS if model.is_own else None)

    def ask(number: int) -> float | str:
        chat, started = _STRESS_CHATS[number % len(_STRESS_CHATS)], time.perf_counter()
        try:
            model.ask(chat, timeout=config.timeout_seconds, max_tokens=limit)
        except ModelyardError as error:
            return str(error)
        return time.perf_counter() - started

    latencies: list[float] = []
    errors: list[str] = []
    for _, outcome in run_each(ask, range(config.requests), config.concurrency, reporter, "stress check"):
        if isinstance(outcome, str):
            errors.append(outcome)
        else:
            latencies.append(outcome)
        if len(errors) > config.max_failures:
            break
    return judge_latencies(latencies, errors, config)


def judge_latencies(latencies: Sequence[float], errors: Sequence[str], config: StressConfig) -> StressReport:
    requests = len(latencies) + len(errors)
    percentiles = {f"p{rank}": percentile(latencies, rank) for rank in _PERCENTILES if latencies}
    passed = False
    if len(errors) > config.max_failures or not latencies:
        reason = f"{len(errors)} of {requests} requests failed. {errors[0]}"
    elif config.max_p95_seconds is not None and percentiles["p95"] > config.max_p95_seconds:
        reason = (
            f"The 95th percentile of latency is {percentiles['p95']:.3g} s, and stress.max_p95_seconds is "
            f"{config.max_p95_seconds:g}. Raise it, or use a smaller quantization or a lower best_of."
        )
    else:
        passed = True
        answered = f"{len(latencies)} of {requests} test requests"
        reason = f"At its start it answered {answered}, in {fmean(latencies):.2f} s each."
    return StressReport(
        passed=passed,
        reason=reason,
        requests=requests,
        failures=len(errors),
        mean=fmean(latencies) if latencies else None,
        percentiles=percentiles,
    )


# The profile: how throughput and latency change as clients are added.


@dataclass(frozen=True)
class _Timing:
    first_token: float
    seconds: float
    tokens: int


def run_profile(
    model: Model, config: ProfileConfig, output: Path, reporter: Reporter = SILENT
) -> ProfileReport:
    """Measure the profile, and write its report and picture. This saturates the endpoint, so pass a throwaway copy."""
    deadline = time.monotonic() + config.deadline_seconds
    levels: list[Level] = []
    ending = "Latency stayed within the target at every level, so the limit may be higher."
    request = _request(config)
    try:
        warm_up = [request | {"prompt": _fresh_prompt(config), "max_tokens": 2}]
        list(run_each(lambda body: _time_request(model, body), warm_up, 1, reporter, "warming up", deadline))
        for clients in sorted(set(config.concurrency)):
            levels.append(_measure_level(model, request, clients, config, reporter, deadline))
            if levels[-1].mean > config.target_seconds:
                ending = f"Latency passed the target at concurrency {clients}."
                break
    except TimeoutError:
        ending = f"The sweep met its deadline of {config.deadline_seconds:g} s (profile.deadline_seconds)."
    except ModelError as error:
        if error.cause is not Cause.BUSY:
            raise
        ending = "The endpoint turned requests away at the next level, as overloaded."
    except RefusedError as error:
        raise InputError(f"{error} Lower profile.input_tokens or profile.output_tokens.") from None
    if not levels:
        raise ModelyardError(f"No level of the profile was finished. {ending}")

    throughput = throughput_at(levels, config.target_seconds)
    if throughput is None:
        found = f"Mean latency is {levels[0].mean:.3g} s at best, above the target of"
    else:
        found = f"{throughput:.3g} requests a second within a mean latency of"
    report = ProfileReport(
        input_tokens=config.input_tokens,
        output_tokens=config.output_tokens,
        target_seconds=config.target_seconds,
        throughput_at_target=throughput,
        levels=levels,
        reason=f"{found} {config.target_seconds:g} s. {ending}",
    )
    output.mkdir(parents=True, exist_ok=True)
    report.write(output / _REPORT_FILE)
    _draw(report, output / PICTURE_FILE)
    return report


def throughput_at(levels: Sequence[Level], target: float) -> float | None:
    """The throughput at a mean latency of `target`, interpolated between levels and never extrapolated."""
    for under, over in pairwise(levels):
        if under.mean <= target < over.mean:
            share = (target - under.mean) / (over.mean - under.mean)
            return under.throughput + share * (over.throughput - under.throughput)
    return max((level.throughput for level in levels if level.mean <= target), default=None)


def _request(config: ProfileConfig) -> dict[str, Any]:
    return {
        "max_input_tokens": config.input_tokens,
        "max_tokens": config.output_tokens,
        "ignore_eos": True,
        "stop": [],
        "cache_prompt": False,
        "stream_options": {"include_usage": True},
    }


def _fresh_prompt(config: ProfileConfig) -> list[int]:
    """Random token ids, so that no prompt is cached even if an engine ignores `cache_prompt`."""
    return random.choices(_PROMPT_IDS, k=config.input_tokens)


def _measure_level(
    model: Model,
    request: dict[str, Any],
    clients: int,
    config: ProfileConfig,
    reporter: Reporter,
    deadline: float,
) -> Level:
    bodies = [
        request | {"prompt": _fresh_prompt(config)} for _ in range(clients * config.requests_per_client)
    ]
    activity = f"profiling at concurrency {clients}"
    started = time.perf_counter()
    finished = run_each(
        lambda body: _time_request(model, body), bodies, clients, reporter, activity, deadline
    )
    # Read the clock as each result arrives, so that the final progress report is not counted in the elapsed time.
    timings, ends = zip(*((timing, time.perf_counter()) for _, timing in finished), strict=True)
    elapsed = ends[-1] - started
    if (shortest := min(timing.tokens for timing in timings)) < config.output_tokens:
        reporter.warn(
            f"A reply had {shortest} tokens, not {config.output_tokens}, so the profile is too optimistic. "
            "Lower profile.input_tokens or profile.output_tokens to fit the model's context."
        )
    latencies = [timing.seconds for timing in timings]
    return Level(
        concurrency=clients,
        requests=len(timings),
        throughput=len(timings) / elapsed,
        tokens_per_second=sum(timing.tokens for timing in timings) / elapsed,
        mean=fmean(latencies),
        p50=percentile(latencies, 50),
        p90=percentile(latencies, 90),
        time_to_first_token=fmean(timing.first_token for timing in timings),
    )


def _time_request(model: Model, body: dict[str, Any]) -> _Timing:
    started = time.perf_counter()
    first_token = tokens = None
    for chunk in model.stream(COMPLETIONS, body):
        if first_token is None and chunk["choices"]:
            first_token = time.perf_counter() - started
        if chunk.get("usage"):
            tokens = chunk["usage"]["completion_tokens"]
    if first_token is None or tokens is None:
        raise TransientError("The endpoint's reply broke off before its end.")
    return _Timing(first_token, time.perf_counter() - started, tokens)


def _draw(report: ProfileReport, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    throughputs = [level.throughput for level in report.levels]
    axes.plot(throughputs, [level.mean for level in report.levels], "o-", label="mean, by number of clients")
    axes.plot(throughputs, [level.p90 for level in report.levels], ".:", color="C0", alpha=0.6, label="p90")
    axes.plot(throughputs, [level.time_to_first_token for level in report.levels], ".-", label="first token")
    for level in report.levels:
        place = (level.throughput, level.mean)
        axes.annotate(str(level.concurrency), place, xytext=(6, -10), textcoords="offset points")
    axes.axhline(report.target_seconds, color="grey", linestyle="--", linewidth=1, label="target")
    axes.set(
        title=f"{report.input_tokens} tokens in, {report.output_tokens} out",
        xlabel="requests a second",
        ylabel="latency in seconds",
        xlim=(0, max(throughputs) * 1.15),
        ylim=(0, None),
    )
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
