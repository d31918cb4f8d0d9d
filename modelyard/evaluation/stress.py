"""The check that a new endpoint answers real requests. It judges the answering, never the answers."""

import time
from collections.abc import Sequence
from statistics import fmean

from modelyard.chat.messages import Message
from modelyard.core.errors import ModelyardError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.evaluation.config import StressConfig
from modelyard.evaluation.reports import StressReport
from modelyard.evaluation.statistics import percentile
from modelyard.evaluation.workers import run_each
from modelyard.serving.client import Model

PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)

# Short, so that the check is quick, and of the shapes that break templates.
_CHATS: list[list[Message]] = [
    [{"role": "user", "content": "Who are you?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}],
    [
        {"role": "user", "content": "Hi!"},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "What is 2 + 2?"},
    ],
    [{"role": "user", "content": "Café 你好 🙂"}],
]


def run_stress(model: Model, config: StressConfig, reporter: Reporter = SILENT) -> StressReport:
    """Sends the check's requests. A model that fails or is absent gives a failed report, not an error."""

    def ask(number: int) -> float | str:
        chat, started = _CHATS[number % len(_CHATS)], time.perf_counter()
        try:
            model.ask(chat, timeout=config.timeout_seconds, max_tokens=config.max_output_tokens)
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
    percentiles = {f"p{rank}": percentile(latencies, rank) for rank in PERCENTILES if latencies}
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
        reason = f"{len(latencies)} of {requests} requests were answered, in {fmean(latencies):.2f} s each."
    return StressReport(
        passed=passed,
        reason=reason,
        requests=requests,
        failures=len(errors),
        mean=fmean(latencies) if latencies else None,
        percentiles=percentiles,
    )
