"""An alias's report: how its trial or its takeover is doing, how accurate both models are, and what that saves."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from io import BytesIO
from typing import Literal

from modelyard.arena.agreement import Point, fingerprint
from modelyard.arena.logged_chats import export_chats
from modelyard.chat.pictures import shown_text
from modelyard.control.changes import Change
from modelyard.control.promotion import (
    Audit,
    Canary,
    Shadow,
    audit_of,
    current_since,
    latest_shadow,
    trained_fingerprints,
)
from modelyard.core.cron import next_time
from modelyard.core.errors import NotFoundError
from modelyard.datasets.pictures import PictureLoader
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import read_prompts
from modelyard.installation.settings import Price
from modelyard.installation.snapshots import scratch_space
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry import successors
from modelyard.registry.records import Alias
from modelyard.registry.request_log import Search
from modelyard.registry.successors import ShadowCall
from modelyard.registry.traffic import Traffic, Usage, percentile, usage

State = Literal["canary", "undone", "shadowing", "cascade", "took over", "handed back", "ended"]
_DISAGREEMENTS_SHOWN = 50
_CORRECTIONS_MEASURED = 200
_SECONDS_SHOWN_BY_MINUTE = 6 * 3600


@dataclass(frozen=True)
class Disagreement:
    """Its text is known for as long as the request log has the request."""

    id: str
    prompt: str | None
    incumbent: str | None
    shadow: str | None
    error: str | None


@dataclass(frozen=True)
class Accuracy:
    """How often each model is right by people's labels."""

    on: Literal["evaluation", "corrections"]
    examples: int
    successor: float
    incumbent: float


@dataclass(frozen=True)
class Period:
    """A minute of an alias that is a few hours old, or else a day."""

    start: int
    requests: int
    failed: int
    """The requests that no version could answer. They are not among the `requests`."""
    local_share: float
    agreement: float | None
    """Estimated from that period's audits, for as long as `gateway.history_days`."""
    shadow_agreement: float | None
    """How often a shadow agreed in that period, whatever its confidence."""
    cost: float | None
    saved: float | None


@dataclass(frozen=True, kw_only=True)
class TrialReport:
    state: State
    model: str
    incumbent: str
    requests: int
    """A canary's own, those that a shadow was compared on, or all of the alias's since a takeover."""
    local_share: float | None = None
    """The share of the alias's replies that the model gave. For a takeover, that is within `gateway.history_days`."""
    proven_share: float | None = None
    """The share of requests that a cascade's threshold admits, or would admit if it started now."""
    threshold: float | None = None
    min_agreement: float | None = None
    agreement: float | None = None
    """Among all of the alias's replies, were the model to serve as it has earned. The incumbent's own agree."""
    agreement_low: float | None = None
    local_agreement: float | None = None
    compared: int | None = None
    agreed: int | None = None
    failed: int | None = None
    new_requests: int | None = None
    new_agreed: int | None = None
    new_agreement_low: float | None = None
    trained_on: int | None = None
    audits: int | None = None
    audits_agreed: int | None = None
    thumbs_down: int = 0
    """On any of the model's replies."""
    incumbent_median_seconds: float | None = None
    incumbent_p90_seconds: float | None = None
    shadow_median_seconds: float | None = None
    shadow_p90_seconds: float | None = None
    over_a_limit: str | None = None
    so_far: str | None = None
    alarm: str | None = None
    accuracy: list[Accuracy] = field(default_factory=list)
    curve: list[Point] = field(default_factory=list)
    disagreements: list[Disagreement] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Report(TrialReport):
    """The takeover that serves an alias, or else its latest trial.

    The sums of money cover the alias's whole life. They need the incumbent's `price`, and leave out your own hardware.
    """

    alias: str
    cost: float | None
    """What hosted models were paid, audits included."""
    audit_cost: float | None
    cost_without: float | None
    """What it would have cost if the incumbent had answered everything."""
    saved: float | None
    missing_price: str | None
    """The setting for the cached tokens that a provider reports. The sums of money are unknown until it is given."""
    series: list[Period]
    next: TrialReport | None = None
    """The canary or shadow that runs beside a takeover."""


def report(yard: Yard, name: str) -> Report:
    if found := find_report(yard, yard.aliases.get(name)):
        return found
    raise NotFoundError(
        f"'{name}' has no canary, and has had no shadow. `modelyard promote ID --shadow` starts one."
    )


def find_report(yard: Yard, alias: Alias) -> Report | None:
    name, audit, shadow = alias.name, audit_of(yard, alias), latest_shadow(yard, alias)
    trials = [_of_shadow(audit)] if audit else []
    if alias.canary:
        trials.append(_of_canary(Canary(yard, alias, yard.submissions.get(alias.canary))))
    elif undone := _of_undone_canary(yard, alias):
        trials.append(undone)
    elif shadow and (alias.shadow or not audit):
        trials.append(_of_shadow(shadow))
    if not trials:
        return None
    local = {*successors.of_alias(yard.database, name), trials[-1].model} - {trials[0].incumbent}
    days = usage(yard.database, f"alias:{name}")
    bill = _Bill.of(yard, name, trials[0].incumbent, local, days)
    return Report(
        **vars(trials[0]),
        alias=name,
        cost=bill.paid(days),
        audit_cost=bill.paid([each for each in days if each.outcome == "audit"]),
        cost_without=bill.without_successors(days),
        saved=bill.saved(days),
        missing_price=bill.missing_price,
        series=list(_series(yard, name, bill, days)),
        next=next(iter(trials[1:]), None),
    )


def _of_canary(trial: Canary) -> TrialReport:
    review, alias, id = trial.review(), trial.alias, trial.candidate.id
    latencies = {id: Counter[float](), alias.current: Counter[float]()}
    for each in usage(trial.yard.database, f"alias:{alias.name}", alias.changed_at, "minute"):
        if each.model in latencies and each.outcome == "answered":
            latencies[each.model] += each.latencies
    return TrialReport(
        state="canary",
        model=id,
        incumbent=alias.current,
        requests=review.requests,
        local_share=_answered(trial.yard, alias, id, alias.current, alias.changed_at)[1],
        failed=review.errors,
        thumbs_down=trial.yard.votes.thumb_counts().get((id, False), 0),
        incumbent_median_seconds=percentile(latencies[alias.current], 0.5),
        incumbent_p90_seconds=percentile(latencies[alias.current], 0.9),
        shadow_median_seconds=percentile(latencies[id], 0.5),
        shadow_p90_seconds=percentile(latencies[id], 0.9),
        over_a_limit=review.suspicion,
        so_far=review.summary,
    )


def _of_undone_canary(yard: Yard, alias: Alias) -> TrialReport | None:
    """The canary that was undone, if no trial or promotion has followed it."""
    moves = [
        each for each in yard.aliases.history(alias.name) if each.action not in ("widen", "end fallback")
    ]
    if len(moves) < 2 or moves[-1].action != "undo canary":
        return None
    began, ended = moves[-2:]
    traffic = Traffic(yard.database, f"alias:{alias.name}")
    window = traffic.window(ended.submission, began.at) - traffic.window(ended.submission, ended.at)
    return TrialReport(
        state="undone",
        model=ended.submission,
        incumbent=alias.current,
        requests=window.requests,
        failed=window.errors,
        thumbs_down=yard.votes.thumb_counts().get((ended.submission, False), 0),
        so_far=ended.reason,
    )


def _of_shadow(trial: Shadow) -> TrialReport:
    found, terms, alpha, model = trial.previewed("repeat").evidence, trial.terms, trial.alpha, trial.candidate
    state, incumbent, minimum = _state(trial), trial.incumbent, terms.min_agreement or 0
    requests, local_share = found.compared, 0.0
    if model.id == trial.alias.current:
        since = current_since(trial.yard, trial.alias)
        requests, local_share = _answered(trial.yard, trial.alias, model.id, incumbent, since)
    threshold = terms.threshold
    if terms.cascade and threshold is None:
        threshold = found.proven(minimum, alpha)
    latencies = trial.calls.latencies()
    figures = TrialReport(
        state=state,
        model=model.id,
        incumbent=incumbent,
        requests=requests,
        local_share=local_share,
        threshold=threshold,
        min_agreement=terms.min_agreement,
        compared=found.compared,
        agreed=found.agreed,
        failed=found.failed,
        new_requests=found.new_requests,
        new_agreed=found.new_agreed,
        trained_on=found.trained_on,
        thumbs_down=trial.yard.votes.thumb_counts().get((model.id, False), 0),
        audits=found.audits if isinstance(trial, Audit) else None,
        audits_agreed=found.audits_agreed if isinstance(trial, Audit) else None,
        incumbent_median_seconds=latencies.get("incumbent", {}).get("median"),
        incumbent_p90_seconds=latencies.get("incumbent", {}).get("p90"),
        shadow_median_seconds=latencies.get("shadow", {}).get("median"),
        shadow_p90_seconds=latencies.get("shadow", {}).get("p90"),
        alarm=model.reason.removeprefix("alarm: ") if model.alarm else None,
        accuracy=[Accuracy(**each) for each in (trial.calls.stored("accuracy") or {}).get("results", ())],
        disagreements=list(map(_disagreement, trial.calls.disagreements(_DISAGREEMENTS_SHOWN))),
    )
    if not found.traffic.total:
        return figures
    if terms.cascade and not found.traffic.levels:
        return replace(figures, so_far="None of its replies was both usable and came with log probabilities.")
    point = found.traffic.at(threshold or 0, alpha)
    # The bound holds at all times at once, so one that was reached stands unless the traffic contradicts it.
    stands = state == "cascade" and point.agreement >= minimum
    return replace(
        figures,
        proven_share=(0 if threshold is None else point.share) if terms.cascade else None,
        agreement=point.agreement,
        agreement_low=max(point.agreement_low, minimum if stands else 0),
        local_agreement=point.local_agreement,
        new_agreement_low=found.new.at(threshold or 0, alpha).agreement_low if found.new.total else 0,
        curve=found.traffic.curve(alpha) if terms.cascade else [],
    )


def _state(trial: Shadow) -> State:
    alias, id = trial.alias, trial.candidate.id
    if id == alias.current:
        return "cascade" if alias.fallback and trial.terms.threshold is not None else "took over"
    if id == alias.shadow:
        return "shadowing"
    return "handed back" if trial.evidence.detector and trial.evidence.detector.alarm else "ended"


def _answered(yard: Yard, alias: Alias, id: str, other: str, since: float) -> tuple[int, float]:
    """How many of the alias's requests two models have answered, and the first one's share of those."""
    windows = (Traffic(yard.database, f"alias:{alias.name}").window(each, since) for each in (id, other))
    own, others = (window.requests - window.errors for window in windows)
    return own + others, own / max(own + others, 1)


def _disagreement(call: ShadowCall) -> Disagreement:
    texts = call.texts or {}
    last_turn = next((shown_text(turn) for turn in reversed(texts.get("messages", ()))), None)
    return Disagreement(
        call.reply_id, last_turn, texts.get("incumbent"), texts.get("shadow"), texts.get("error")
    )


def draw_curve(figures: TrialReport) -> bytes:
    """A PNG of a cascade's share against the alias's agreement."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7, 3.8), dpi=110, layout="constrained")
    axes, shares = figure.subplots(), [point.share for point in figures.curve]
    axes.plot(shares, [point.agreement for point in figures.curve], label="observed")
    axes.plot(shares, [point.agreement_low for point in figures.curve], "C0:", label="lower bound")
    if figures.min_agreement:
        axes.axhline(figures.min_agreement, color="C3", linewidth=1, label="minimum")
    if figures.proven_share and figures.agreement:
        axes.plot(figures.proven_share, figures.agreement, "C2o", label="proven")
    axes.set(xlabel="share answered locally", ylabel="agreement of all replies", xlim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(picture := BytesIO(), format="png")
    return picture.getvalue()


# Money.


@dataclass(frozen=True)
class _Bill:
    """Prices an alias's usage. A request that reported no tokens costs what such requests do on average."""

    incumbent: str
    local: Collection[str]
    """The models that answer in the incumbent's place."""
    prices: dict[str, Price]
    missing_price: str | None
    means: dict[tuple[str, bool], float]
    """What a request costs on average, by its model and by whether it was an audit."""
    local_value: float | None
    """What the incumbent would have charged for a request that was answered locally."""

    @classmethod
    def of(
        cls, yard: Yard, name: str, incumbent: str, local: Collection[str], days: Sequence[Usage]
    ) -> "_Bill":
        entries, external = yard.submissions.hosted_versions(name), yard.settings.external
        prices = {
            id: api.price for id, entry in entries.items() if (api := external.get(entry)) and api.price
        }
        groups = defaultdict[tuple[str, bool], list[Usage]](list)
        for each in days:
            if each.model in prices and each.metered:
                if lacking := prices[each.model].missing(each.cached_tokens, each.cache_write_tokens):
                    return cls(
                        incumbent, local, {}, f"external.{entries[each.model]}.price.{lacking}", {}, None
                    )
                groups[each.model, each.outcome == "audit"].append(each)
        means = {key: prices[key[0]].of(*_mean_tokens(rows)) for key, rows in groups.items()}
        audits, own, value = groups[incumbent, True], groups[incumbent, False], None
        if audits or own:
            # Audits are a fair sample of the local requests, but too rare to keep the provider's cache as warm as
            # callers would. So they give the length of a request, and callers' own give the share that is cached.
            prompt, completion, *_ = _mean_tokens(audits or own)
            whole, _, *cache = _mean_tokens(own or audits)
            value = prices[incumbent].of(
                prompt, completion, *(prompt * each / (whole or 1) for each in cache)
            )
        return cls(incumbent, local, prices, None, means, value)

    def paid(self, rows: Sequence[Usage]) -> float | None:
        if self.local_value is None:
            return None
        return sum(
            price.of(*each.tokens)
            + (each.requests - each.metered) * (self._mean(each.model, is_audit=each.outcome == "audit") or 0)
            for each in rows
            if (price := self.prices.get(each.model)) and each.outcome in ("answered", "abandoned", "audit")
        )

    def without_successors(self, rows: Sequence[Usage]) -> float | None:
        paid = self.paid([each for each in rows if each.model not in self.local and each.outcome != "audit"])
        return None if paid is None else paid + (self.local_value or 0) * self.answered_locally(rows)

    def saved(self, rows: Sequence[Usage]) -> float | None:
        paid, otherwise = self.paid(rows), self.without_successors(rows)
        return None if paid is None or otherwise is None else otherwise - paid

    def answered_locally(self, rows: Sequence[Usage]) -> int:
        return sum(each.requests for each in rows if each.model in self.local and each.outcome == "answered")

    def _mean(self, model: str, *, is_audit: bool) -> float | None:
        return self.means.get((model, is_audit), self.means.get((model, not is_audit)))


def _mean_tokens(rows: Sequence[Usage]) -> list[float]:
    metered = sum(each.metered for each in rows)
    return [sum(counts) / metered for counts in zip(*(each.tokens for each in rows), strict=True)]


def plain_series(yard: Yard, name: str) -> list[Period]:
    """The requests over time of an alias that has no report."""
    nothing_priced = _Bill("", (), {}, None, {}, None)
    return list(_series(yard, name, nothing_priced, usage(yard.database, f"alias:{name}")))


def _series(yard: Yard, name: str, bill: _Bill, days: Sequence[Usage]) -> Iterator[Period]:
    recent = time.time() - _SECONDS_SHOWN_BY_MINUTE
    minutes = usage(yard.database, f"alias:{name}", recent, "minute")
    is_young = sum(each.requests for each in minutes) >= sum(each.requests for each in days)
    served, shadowed = (
        agreement(yard.database, bill.local, 60 if is_young else 86_400)
        for agreement in (successors.served_agreement, successors.shadow_agreement)
    )
    periods: dict[int, list[Usage]] = defaultdict(list)
    for each in minutes if is_young else days:
        periods[each.start].append(each)
    for start, rows in periods.items():
        requests = sum(each.requests for each in rows if each.outcome == "answered")
        share = bill.answered_locally(rows) / max(requests, 1)
        yield Period(
            start=start,
            requests=requests,
            failed=sum(each.requests for each in rows if each.outcome == "failed"),
            local_share=share,
            agreement=served.get(start) if share else 1,
            shadow_agreement=shadowed.get(start),
            cost=bill.paid(rows),
            saved=bill.saved(rows),
        )


# Accuracy.


def accuracy_measurements(yard: Yard) -> Iterator[Change]:
    """Measure each successor and its incumbent on people's labels: at first, on the schedule for scores, and whenever
    the alias's corrections have doubled.
    """
    for alias in yard.aliases.all():
        trials = [audit_of(yard, alias), latest_shadow(yard, alias) if alias.shadow else None]
        for trial in filter(None, trials):
            rows = (row for row in yard.requests.counts() if row["route"] == f"alias:{alias.name}")
            corrections, last = sum(row["corrected"] for row in rows), trial.terms.measured_at
            if not trial.terms.min_agreement or not (corrections or spec_of(trial.candidate).evaluation):
                continue
            stored = trial.calls.stored("accuracy") or {"corrections": 0}
            is_due = (
                last is None or next_time(yard.settings.automation.schedules.rescore, last) <= time.time()
            )
            if is_due or corrections >= max(1, 2 * stored["corrections"]):
                measure = partial(_measure_accuracy, trial, stored | {"corrections": corrections})
                yield Change(f"Measure the accuracy of {trial.candidate.id} and {trial.incumbent}.", measure)


def _measure_accuracy(trial: Shadow, stored: dict[str, object]) -> None:
    from modelyard.control.measuring import measure, own_prompts

    yard, model = trial.yard, trial.candidate
    # The attempt is recorded first, so that one which fails does not pay the incumbent again every minute.
    trial.calls.store({}, accuracy=stored, measured_at=time.time())
    config = spec_of(model).evaluation or EvaluationConfig(prompts="corrections")
    taught, results = trained_fingerprints(yard, model), []
    corrected = [
        entry
        for entry in yard.requests.each(Search(trial.alias.name))
        if entry.correction is not None and fingerprint(entry.exchange.request) not in taught
    ]
    with scratch_space(yard) as scratch:
        export_chats(
            yard.database, corrected[-_CORRECTIONS_MEASURED:], chats := scratch.folder / "corrections.jsonl"
        )
        files = {"evaluation": own_prompts(yard, model.id)} if spec_of(model).evaluation else {}
        for name, file in (files | ({"corrections": chats} if chats.stat().st_size else {})).items():
            loader = PictureLoader(yard.settings.pictures.allowed_hosts, quick=True)
            if any(prompt.has_right_answer for prompt in read_prompts(file, loader=loader)):
                ours, theirs = (
                    measure(yard, id, file, keep=False, config=config) for id in (model.id, trial.incumbent)
                )
                results.append(
                    {
                        "on": name,
                        "examples": ours["checked"],
                        "successor": ours["accuracy"],
                        "incumbent": theirs["accuracy"],
                    }
                )
    trial.calls.store({}, accuracy=stored | {"results": results}, measured_at=time.time())
