"""Moves an alias, either on request or on the verdict of a trial.

A trial compares a candidate with the alias's incumbent. A canary answers a share of the alias's requests, a shadow
answers copies of them, and a challenger meets the incumbent in an arena. Once a shadow has taken over, its trial goes
on as an audit. Each kind gathers its own evidence and has its own statistical test, in `modelyard.arena`. A verdict
takes effect only in `Trial.settle`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import TypeAdapter

from modelyard.arena.agreement import AUDITS_PER_ALPHA, Detector, Evidence, fingerprints_taught
from modelyard.arena.canary import CanaryReview, review_canary
from modelyard.arena.retirement import proven_better
from modelyard.control.changes import Change
from modelyard.control.views import canary_record
from modelyard.core.errors import InputError
from modelyard.datasets.rows import TRAIN_FILE, read_rows
from modelyard.installation.endpoints import verified_folder
from modelyard.installation.settings import PromotionSettings
from modelyard.installation.spec import Takeover, spec_of
from modelyard.installation.yard import Yard
from modelyard.registry import successors
from modelyard.registry.aliases import takeover_of
from modelyard.registry.records import Alias, Status, Submission, Successor
from modelyard.registry.statuses import end_alarm, raise_alarm
from modelyard.registry.successors import Novelty, ShadowCalls
from modelyard.registry.traffic import Call, Thumb, Traffic

_REVIEW_BATCH = 5000
_REVIEW_SECONDS = 3600
_UNPROVEN_ALARM_SECONDS = 86_400
_FAILED_AUDITS_FOR_ALARM = 10
_SHARE_WORTH_WIDENING = 0.005


class Verdict(NamedTuple):
    action: Literal["promote", "undo"]
    reason: str
    threshold: float | None = None
    """For a cascade, the confidence from which it answers."""
    contexts: list[str] | None = None


@dataclass(frozen=True)
class Trial(ABC):
    """A candidate on trial against `alias.current`. Its verdict is dropped if the alias has changed meanwhile."""

    actor: ClassVar[str] = "promotion policy"
    yard: Yard
    alias: Alias
    candidate: Submission

    @abstractmethod
    def test(self) -> Verdict | None:
        """What the evidence shows, or None while it is too early to say."""

    def verdict(self) -> Verdict | None:
        verdict = self.test()
        # Good traffic does not make up for a check that the candidate's spec requires.
        return None if verdict and verdict.action == "promote" and self.candidate.awaiting else verdict

    def due(self) -> Change | None:
        if not (verdict := self.verdict()):
            return None
        return Change(
            f"{verdict.action.capitalize()} {self.candidate.id}: {verdict.reason}",
            partial(self.settle, verdict),
        )

    def settle(self, verdict: Verdict) -> None:
        aliases, warm_seconds = self.yard.aliases, self.yard.settings.promotion.warm_seconds
        if verdict.action == "promote":
            aliases.promote(
                self.candidate.id,
                self.actor,
                verdict.reason,
                warm_seconds,
                seen=self.alias,
                threshold=verdict.threshold,
                contexts=verdict.contexts,
            )
        else:
            aliases.roll_back(self.alias.name, self.actor, verdict.reason, warm_seconds, seen=self.alias)


def trial_changes(yard: Yard, alias: Alias) -> Iterator[Change]:
    """Start the shadow that a spec asks for, or else settle the first of the alias's trials that is due."""
    if successor := _successor(yard, alias):
        reason = "its spec has `takeover`"
        start = partial(
            yard.aliases.start_shadow,
            successor.id,
            Shadow.actor,
            reason,
            _terms(spec_of(successor).takeover),
            seen=alias,
        )
        yield Change(f"Let {successor.id} shadow '{alias.name}'.", start)
    elif change := next(filter(None, (trial.due() for trial in _trials(yard, alias))), None):
        yield change


def _trials(yard: Yard, alias: Alias) -> Iterator[Trial]:
    if audit := audit_of(yard, alias):
        yield audit
    if alias.canary:
        yield Canary(yard, alias, yard.submissions.get(alias.canary))
        return
    if alias.shadow and (shadow := latest_shadow(yard, alias)):
        yield shadow
    yield from _challengers(yard, alias)


def _untried(yard: Yard, alias: Alias, newer_than: int) -> list[Submission]:
    """The newer versions that have not been tried since they were deployed. That excludes any that were rolled back."""
    last_tried = {move.submission: move.at for move in yard.aliases.history(alias.name)}
    return [
        version
        for version in yard.submissions.find(Status.DEPLOYED, name=alias.name)
        if version.takes_traffic
        and version.version > newer_than
        and last_tried.get(version.id, 0) < version.changed_at
    ]


class Canary(Trial):
    """A trial on a share of the alias's real traffic. Changing the share starts the trial again."""

    def test(self) -> Verdict | None:
        seconds = time.time() - self.alias.changed_at
        return canary_verdict(self.review(), seconds, self.yard.settings.promotion)

    def review(self) -> CanaryReview:
        traffic = Traffic(self.yard.database, f"alias:{self.alias.name}")
        ids, since = [self.candidate.id, self.alias.current], self.alias.changed_at
        evidence = traffic.calls(ids, since), traffic.thumbs(ids, since)
        share = self.alias.canary_percent / 100
        return review_under(self.yard.settings.promotion, *evidence, self.candidate.id, share)


def review_under(
    settings: PromotionSettings, calls: Sequence[Call], thumbs: Sequence[Thumb], canary: str, share: float
) -> CanaryReview:
    limits = settings.max_extra_error_rate, settings.max_latency_ratio, settings.alpha
    return review_canary(calls, thumbs, canary, share, *limits)


def canary_verdict(review: CanaryReview, seconds: float, settings: PromotionSettings) -> Verdict | None:
    """What to do with a canary that has run for `seconds`."""
    if review.requests < settings.canary_requests:
        return None
    if review.fault:
        return Verdict("undo", review.fault)
    if review.suspicion or seconds < settings.canary_seconds:
        return None
    return Verdict("promote", review.summary)


@dataclass(frozen=True)
class Shadow(Trial):
    """A trial of whether the candidate's replies agree with the incumbent's."""

    actor: ClassVar[str] = "takeover policy"
    terms: Successor

    @cached_property
    def calls(self) -> ShadowCalls:
        return ShadowCalls(self.yard.database, self.terms.id, self.terms.since)

    @cached_property
    def evidence(self) -> Evidence:
        """What the reviewed calls show. It is this object's own copy."""
        return TypeAdapter(Evidence).validate_python(self.calls.stored("evidence") or {})

    @property
    def alpha(self) -> float:
        return self.yard.settings.promotion.alpha

    @property
    def incumbent(self) -> str:
        """The model that it is compared with. A next generation is held to the same one as its predecessor."""
        alias = self.alias
        if alias.current != self.candidate.id:
            return str(alias.fallback) if audit_of(self.yard, alias) else alias.current
        history = reversed(self.yard.aliases.history(alias.name))
        ended = (move.submission for move in history if move.action == "end fallback")
        return alias.fallback or next(ended, alias.previous or alias.current)

    def test(self) -> Verdict | None:
        minimum, found = self.terms.min_agreement, self.evidence
        if minimum is None:
            return None
        if self.terms.cascade:
            return self._test_cascade(minimum)
        if not all(tally.proves(0, minimum, self.alpha) for tally in (found.traffic, found.new)):
            return None
        on_all, on_new = (tally.at(0, self.alpha).agreement_low for tally in (found.traffic, found.new))
        return Verdict(
            "promote",
            f"As a shadow it agreed on {found.agreed:,} of {found.compared:,} requests, and on {found.new_agreed:,} "
            f"of the {found.new_requests:,} that were new to it, so both rates are above {minimum:.1%} "
            f"(sequential test: lower bounds {on_all:.1%} and {on_new:.1%}, alpha = {self.alpha:g}).",
        )

    def due(self) -> Change | None:
        # Each review costs a Dagster run, so wait until requests have gathered for one sensor interval.
        settled = time.time() - self.yard.settings.automation.sensor_seconds
        if any(call.at < settled for call in self.calls.unreviewed(1).values()) or self.verdict():
            return Change(f"Review the replies of the shadow {self.candidate.id}.", self._review_and_settle)
        return None

    def previewed(self, novelty: Novelty) -> "Shadow":
        """This trial with the calls that wait for a review added to its evidence, but not stored."""
        trial = replace(self)
        for call in self.calls.unreviewed(_REVIEW_BATCH).values():
            trial.evidence.add(call, novelty)
        return trial

    def _test_cascade(self, minimum: float) -> Verdict | None:
        traffic, threshold = self.evidence.traffic, self.evidence.proven(minimum, self.alpha)
        if threshold is None or not traffic.is_ready(threshold, minimum):
            return None
        reason = self._proof(threshold)
        if predecessor := audit_of(self.yard, self.alias):
            to_beat = self.evidence.by_predecessor / traffic.total
            if traffic.share(threshold) < to_beat + _SHARE_WORTH_WIDENING:
                return None
            reason += f" {predecessor.candidate.id} answered {to_beat:.1%} of the same requests."
        return Verdict("promote", reason, threshold, self.evidence.proven_contexts())

    def _proof(self, threshold: float) -> str:
        point = self.evidence.traffic.at(threshold, self.alpha)
        return (
            f"It answers from a confidence of {threshold}, which {point.share:.1%} of requests reach. By "
            f"{self.evidence.compared:,} comparisons, {point.agreement:.1%} of the alias's replies then agree with the "
            f"incumbent's (sequential test: above {self.terms.min_agreement:.1%}, alpha = {self.alpha:g})."
        )

    def _review_and_settle(self) -> None:
        """Decide which requests were new to the shadow. That reads its dataset, which is too slow for a sensor."""
        trial, taught = replace(self), trained_fingerprints(self.yard, self.candidate)
        while calls := self.calls.unreviewed(_REVIEW_BATCH):
            counted = self.calls.counted_among({call.fingerprint for call in calls.values()})
            novelties: dict[int, Novelty] = {}
            for number, call in calls.items():
                if call.fingerprint in taught:
                    novelties[number] = "trained"
                elif call.fingerprint in counted or not call.weight:
                    novelties[number] = "repeat"
                else:
                    novelties[number] = "new"
                    counted.add(call.fingerprint)
                trial.evidence.add(call, novelties[number])
            self.calls.store(novelties, evidence=asdict(trial.evidence), compared=trial.evidence.compared)
            if len(calls) < _REVIEW_BATCH:
                break
        if verdict := trial.verdict():
            trial.settle(verdict)


@dataclass(frozen=True)
class Audit(Shadow):
    """The trial of a shadow that has taken over. It widens a cascade as evidence comes in, or hands the alias back."""

    took_over_at: float

    @cached_property
    def evidence(self) -> Evidence:
        found = super().evidence
        if not found.detector or found.took_over_at != self.took_over_at:
            found.took_over_at = self.took_over_at
            found.audits = found.audits_agreed = found.audits_failing = 0
            found.detector = Detector(self.terms.min_agreement or 0, self.alpha)
        return found

    def test(self) -> Verdict | None:
        found, minimum, serving = self.evidence, self.terms.min_agreement or 0, self.terms.threshold
        if run := found.detector and found.detector.alarm:
            return Verdict(
                "undo",
                f"{run.disagreed:,.0f} of its latest audits disagreed with {self.alias.fallback}, which puts the "
                f"alias's agreement at {1 - run.disagreed / run.total:.1%}, under the minimum of {minimum:.1%} (change "
                f"detector: alpha = {self.alpha:g} for each {AUDITS_PER_ALPHA:,} audits).",
            )
        if (
            serving is None
            or (threshold := found.proven(minimum, self.alpha)) is None
            or threshold >= serving
        ):
            return None
        # Each step is a line in the alias's history, so small ones are saved up, unless they complete the takeover.
        share = found.traffic.share
        if share(threshold) < min(share(serving) + _SHARE_WORTH_WIDENING, share(0)):
            return None
        return Verdict("promote", self._proof(threshold), threshold, self.terms.contexts)

    def due(self) -> Change | None:
        # An audit never ends, so it is reviewed only if that may change something, or if much has gathered.
        id, waiting, ahead = self.candidate.id, self.calls.unreviewed(_REVIEW_BATCH), self.previewed("new")
        is_stale = any(call.at < time.time() - _REVIEW_SECONDS for call in waiting.values())
        if ahead.verdict() or is_stale or len(waiting) == _REVIEW_BATCH:
            return Change(f"Review the audits of {id}.", self._review_and_settle)
        problem = self._problem(ahead.evidence)
        if problem and not self.candidate.alarm:
            return Change(f"Raise an alarm on {id}: {problem}", partial(self._raise_alarm, problem))
        if not problem and self.candidate.alarm == "takeover":
            end = partial(
                end_alarm, self.yard.database, self.candidate, self.actor, "it serves as it was proven to"
            )
            return Change(f"End the alarm on {id}.", end)
        return None

    def settle(self, verdict: Verdict) -> None:
        if verdict.action == "promote":
            super().settle(verdict)
            return
        id = self.candidate.id
        # What a cascade proved is void once its traffic has changed, but it may still earn a stricter threshold.
        retried = id if self.terms.cascade and not self.alias.shadow else None
        self.hand_back(self.actor, f"{id} handed back the traffic: {verdict.reason}", retried)
        self._raise_alarm(f"it handed back the traffic: {verdict.reason}")

    def hand_back(self, actor: str, reason: str, shadow: str | None) -> None:
        """Return the alias to the incumbent, and let `shadow` start a new trial on the same terms."""
        aliases = self.yard.aliases
        alias = aliases.hand_back(self.alias, actor, reason, self.yard.settings.promotion.warm_seconds)
        if shadow:
            terms = {name: getattr(self.terms, name) for name in ("min_agreement", "cascade", "audit")}
            aliases.start_shadow(shadow, actor, "It must prove itself on today's traffic.", terms, seen=alias)

    def _problem(self, found: Evidence) -> str | None:
        """What the owner should know, though it is no evidence against the successor."""
        if found.audits_failing >= _FAILED_AUDITS_FOR_ALARM:
            return (
                f"its last {found.audits_failing:,} audits got no reply from {self.alias.fallback}, so nothing checks "
                "it. The gateway's log says why."
            )
        if found.unproven_at > max(self.took_over_at, time.time() - _UNPROVEN_ALARM_SECONDS):
            return (
                f"requests have a system prompt or tools that it was not proven on, so {self.alias.fallback} answers "
                f"them. To prove a version on them, submit `from: {self.candidate.id}`."
            )
        return None

    def _raise_alarm(self, problem: str) -> None:
        raise_alarm(
            self.yard.database, self.yard.submissions.get(self.candidate.id), self.actor, problem, "takeover"
        )


def latest_shadow(yard: Yard, alias: Alias) -> Shadow | None:
    """The trial of the alias's latest shadow, which may be over. A deleted model leaves none."""
    started = list(successors.of_alias(yard.database, alias.name).values())
    if not started or not (found := yard.submissions.find(id=started[-1].id)):
        return None
    return Shadow(yard, alias, found[0], started[-1])


def audit_of(yard: Yard, alias: Alias) -> Audit | None:
    """The audit of the alias's current version, if that took over."""
    if not alias.fallback or not (
        terms := takeover_of(alias, successors.of_alias(yard.database, alias.name))
    ):
        return None
    return Audit(yard, alias, yard.submissions.get(alias.current), terms, current_since(yard, alias))


def current_since(yard: Yard, alias: Alias) -> float:
    """When the alias was pointed at its current version."""
    moves = yard.aliases.history(alias.name)
    return max((move.at for move in moves if move.action in ("promote", "rollback")), default=0)


def _terms(takeover: Takeover | None) -> dict[str, Any]:
    return takeover.model_dump(include={"min_agreement", "cascade", "audit"}) if takeover else {}


def _successor(yard: Yard, alias: Alias) -> Submission | None:
    """The newest version whose spec has `takeover`, unless it has been tried since it was deployed."""
    versions = yard.submissions.find(Status.DEPLOYED, name=alias.name)
    asking = [each for each in versions if spec_of(each).takeover and each.takes_traffic]
    if not asking or alias.canary:
        return None
    newest_rival = max(
        (each.version for each in versions if each.id in (alias.current, alias.shadow)), default=0
    )
    return next((each for each in _untried(yard, alias, newest_rival) if each.id == asking[-1].id), None)


def trained_fingerprints(yard: Yard, submission: Submission) -> set[str]:
    """The fingerprints of the requests that the model was trained on, including those of adapters that it continues."""
    dataset = yard.journal.stages(submission.id).get("dataset")
    is_stored = dataset and dataset.key and yard.store.find(dataset.key)
    rows = read_rows(verified_folder(yard, str(dataset.key)) / TRAIN_FILE) if dataset and is_stored else ()
    parents = yard.submissions.find(id=spec_of(submission).continues_from or "")
    return {each for row in rows for each in fingerprints_taught(row)}.union(
        *(trained_fingerprints(yard, each) for each in parents)
    )


@dataclass(frozen=True)
class Challenger(Trial):
    """A trial on the arena votes that the candidate has won and lost against the incumbent."""

    proof: str

    def test(self) -> Verdict:
        return Verdict("promote", self.proof)


def _challengers(yard: Yard, alias: Alias) -> list[Challenger]:
    """The newer versions that are proven to beat the incumbent in its arena, strongest evidence first."""
    champion = yard.submissions.get(alias.current)
    arena = champion.arena
    if not arena or not yard.settings.arena(arena).promote_challenger:
        return []
    contenders = [each for each in _untried(yard, alias, champion.version) if each.arena == arena]
    proven = proven_better(yard.database, arena, champion, contenders, yard.settings.arena(arena).retirement)
    return [Challenger(yard, alias, *case[1:]) for case in sorted(proven, key=lambda case: -case[0])]


# Moving an alias on request, and the controller that settles the trials.


def promote(
    yard: Yard,
    id: str,
    actor: str,
    reason: str = "",
    canary: float | None = None,
    *,
    shadow: bool = False,
    cascade: float | None = None,
    changed_at: float | None = None,
) -> Alias:
    """Point the alias, which is the spec's name, at this version.

    A canary first gets that percentage of its requests. A shadow only gets a copy of each. `cascade` is a minimum
    agreement, and starts a shadow that takes over the share on which it can prove that.
    """
    submission = yard.submissions.get(id)
    seen = _as_seen(yard, submission.name, changed_at)
    if shadow or cascade is not None:
        if canary is not None:
            raise InputError("A version is either a shadow or a canary. Choose one.")
        takeover = spec_of(submission).takeover
        if cascade is not None:
            if not 0 < cascade < 1:
                raise InputError(
                    f"A cascade's minimum agreement is above 0 and below 1, such as 0.95, got {cascade:g}."
                )
            takeover = Takeover(**_terms(takeover) | {"min_agreement": cascade, "cascade": True})
        return yard.aliases.start_shadow(id, actor, reason, _terms(takeover), seen=seen)
    if canary is None:
        return yard.aliases.promote(id, actor, reason, yard.settings.promotion.warm_seconds, seen=seen)
    if not 0 < canary < 100:
        raise InputError(f"A canary's share is a percentage above 0 and below 100, got {canary:g}.")
    return yard.aliases.start_canary(id, canary, actor, reason, seen=seen)


def rollback(yard: Yard, name: str, actor: str, reason: str = "", changed_at: float | None = None) -> Alias:
    """End an alias's canary or shadow, or else take it one version further back."""
    alias, seen = yard.aliases.get(name), _as_seen(yard, name, changed_at)
    if alias.canary:
        # The calls behind a trial expire, so the history keeps their sum.
        reason = ". ".join(filter(None, (reason.rstrip("."), canary_record(yard, alias))))
    return yard.aliases.roll_back(name, actor, reason, yard.settings.promotion.warm_seconds, seen=seen)


def _as_seen(yard: Yard, name: str, changed_at: float | None) -> Alias | None:
    """What the alias must equal for a change to go ahead, if the caller gave the `changed_at` that it last saw.

    A sensor may end a trial while its owner is deciding. A rollback would then remove the good version, and a
    promotion would bring back the one that has just been proven worse.
    """
    return None if changed_at is None else replace(yard.aliases.get(name), changed_at=changed_at)


def unpromote(yard: Yard, name: str, actor: str) -> None:
    """Remove an alias, so that its model can be retired. Its history stays."""
    yard.aliases.remove(name, actor)


def promotions(yard: Yard) -> Iterator[Change]:
    """Start and settle the trials of canaries, shadows and challengers, and deactivate replaced versions."""
    for alias in yard.aliases.all():
        yield from trial_changes(yard, alias)
        if not alias.canary and alias.warm_until and alias.warm_until <= time.time():
            yield Change(f"Stop keeping {alias.previous} warm.", partial(yard.aliases.cool, alias))
        yield from _deactivate_replaced(yard, alias.name)


def _deactivate_replaced(yard: Yard, name: str) -> Iterator[Change]:
    """Deactivate replaced versions after their warm time, except those that are in an arena or were redeployed."""
    protected, cold_before = yard.aliases.protected(), time.time() - yard.settings.promotion.warm_seconds
    for version in yard.submissions.find(Status.DEPLOYED, name=name, arena=None, pinned=False):
        move = None if version.id in protected else yard.aliases.replacements(name).get(version.id)
        if move and version.changed_at <= move.at <= cold_before:
            reason = f"{move.submission} replaced it, and its warm time is over."
            retire = partial(yard.statuses.retire, version, Trial.actor, reason)
            yield Change(f"Deactivate {version.id}: {reason}", retire)
