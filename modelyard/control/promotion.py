"""Moves an alias, either on request or on the verdict of a trial.

A trial compares a candidate with the alias's incumbent. A canary answers a share of the alias's requests, a shadow
answers copies of them, and a challenger meets the incumbent in an arena. Each kind gathers its own evidence and has
its own statistical test, in `modelyard.arena`. A verdict takes effect only in `Trial.settle`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

from modelyard.arena.agreement import fingerprints_taught, is_proven, lower_bound
from modelyard.arena.canary import CanaryReview, review_canary
from modelyard.arena.retirement import proven_better
from modelyard.chat.messages import message_text
from modelyard.control.changes import Change
from modelyard.core.errors import InputError, NotFoundError
from modelyard.datasets.rows import TRAIN_FILE, read_rows
from modelyard.installation.endpoints import verified_folder
from modelyard.installation.settings import PromotionSettings
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import Alias, Status, Submission
from modelyard.registry.traffic import Call, Novelty, ShadowCall, ShadowCalls, Thumb, Traffic

_REVIEW_BATCH = 1000
_DISAGREEMENTS_SHOWN = 50


class Verdict(NamedTuple):
    action: Literal["promote", "undo"]
    reason: str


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
            aliases.promote(self.candidate.id, self.actor, verdict.reason, warm_seconds, seen=self.alias)
        else:
            aliases.roll_back(self.alias.name, self.actor, verdict.reason, warm_seconds, seen=self.alias)


def trial_changes(yard: Yard, alias: Alias) -> Iterator[Change]:
    """Start the shadow that a spec asks for, or else settle the first of the alias's trials that is due."""
    if successor := _successor(yard, alias):
        reason = "its spec has `takeover`"
        start = partial(yard.aliases.start_shadow, successor.id, Shadow.actor, reason, seen=alias)
        yield Change(f"Let {successor.id} shadow '{alias.name}'.", start)
    elif change := next(filter(None, (trial.due() for trial in _trials(yard, alias))), None):
        yield change


def trial_report(yard: Yard, name: str) -> dict[str, Any]:
    """How the alias's canary is doing, or else how its latest shadow is doing or did."""
    alias = yard.aliases.get(name)
    if alias.canary:
        return Canary(yard, alias, yard.submissions.get(alias.canary)).report()
    if shadow := latest_shadow(yard, alias):
        return shadow.report() | {"disagreements": shadow.disagreements()}
    raise NotFoundError(
        f"'{name}' has no canary, and has had no shadow. `modelyard promote ID --shadow` starts one."
    )


def _trials(yard: Yard, alias: Alias) -> Iterator[Trial]:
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
        return canary_verdict(self._review(), seconds, self.yard.settings.promotion)

    def report(self) -> dict[str, Any]:
        review = self._review()
        return {
            "alias": self.alias.name,
            "canary": self.candidate.id,
            "state": "canary",
            "requests": review.requests,
            "failed": review.errors,
            "over_a_limit": review.suspicion,
            "so_far": review.summary,
        }

    def _review(self) -> CanaryReview:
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
    """A trial of whether the candidate's replies agree with the replies that the clients got."""

    actor: ClassVar[str] = "takeover policy"
    calls: ShadowCalls

    def test(self) -> Verdict | None:
        takeover, alpha = spec_of(self.candidate).takeover, self.yard.settings.promotion.alpha
        if takeover is None:
            return None
        # Both rates are tested. Agreement on all traffic could hide that the shadow only repeats its training data,
        # and agreement on new requests could hide that it is wrong on the frequent ones. A wrong takeover must pass
        # a test whose claim is false, so each of the two tests may use the whole of alpha.
        tallies = self.calls.tallies()
        traffic, new = tallies.traffic, tallies.new
        if not all(is_proven(*each, takeover.min_agreement, alpha) for each in (traffic, new)):
            return None
        return Verdict(
            "promote",
            f"As a shadow it agreed on {traffic.agreed:,} of {sum(traffic):,} requests, and on {new.agreed:,} of "
            f"the {sum(new):,} that were new to it, so both rates are above {takeover.min_agreement:.1%} "
            f"(sequential test: lower bounds {lower_bound(*traffic, alpha):.1%} and "
            f"{lower_bound(*new, alpha):.1%}, alpha = {alpha:g}).",
        )

    def due(self) -> Change | None:
        # Each review costs a Dagster run, so wait until requests have gathered for one sensor interval.
        settled = time.time() - self.yard.settings.automation.sensor_seconds
        if any(call.at < settled for call in self.calls.unreviewed(1).values()) or self.verdict():
            return Change(f"Review the replies of the shadow {self.candidate.id}.", self._review_and_settle)
        return None

    def report(self) -> dict[str, Any]:
        """The shadow's figures. They contain no text from callers."""
        id, takeover, tallies = self.candidate.id, spec_of(self.candidate).takeover, self.calls.tallies()
        traffic, new, alpha = tallies.traffic, tallies.new, self.yard.settings.promotion.alpha
        states = {self.alias.current: "took over", self.alias.shadow: "shadowing"}
        return {
            "alias": self.alias.name,
            "shadow": id,
            "state": states.get(id, "ended"),
            "min_agreement": takeover.min_agreement if takeover else None,
            "requests": sum(traffic),
            "agreed": traffic.agreed,
            "failed": tallies.failed,
            "agreement": traffic.agreed / sum(traffic) if sum(traffic) else None,
            "agreement_low": lower_bound(*traffic, alpha),
            "new_requests": sum(new),
            "new_agreed": new.agreed,
            "new_agreement_low": lower_bound(*new, alpha),
            "trained_on": tallies.trained,
            "unreviewed": tallies.unreviewed,
            **{
                f"{model}_{name}_seconds": value
                for model, each in self.calls.latencies().items()
                for name, value in each.items()
            },
        }

    def disagreements(self) -> list[dict[str, Any]]:
        """The latest disagreements, with their text for as long as the request log has it."""
        return [_disagreement(call) for call in self.calls.disagreements(_DISAGREEMENTS_SHOWN)]

    def _review_and_settle(self) -> None:
        """Decide which requests were new to the shadow. That reads its dataset, which is too slow for a sensor."""
        taught = _trained_fingerprints(self.yard, self.candidate)
        while calls := self.calls.unreviewed(_REVIEW_BATCH):
            counted = self.calls.counted_among({call.fingerprint for call in calls.values()})
            novelties: dict[int, Novelty] = {}
            for number, call in calls.items():
                if call.fingerprint in taught:
                    novelties[number] = "trained"
                else:
                    novelties[number] = "repeat" if call.fingerprint in counted else "new"
                    counted.add(call.fingerprint)
            self.calls.review(novelties)
            if len(calls) < _REVIEW_BATCH:
                break
        if verdict := self.verdict():
            self.settle(verdict)


def latest_shadow(yard: Yard, alias: Alias) -> Shadow | None:
    """The trial of the alias's latest shadow, which may be over. A deleted model leaves none."""
    starts = [move for move in yard.aliases.history(alias.name) if move.action == "shadow"]
    if not starts or not (found := yard.submissions.find(id=starts[-1].submission)):
        return None
    return Shadow(yard, alias, found[0], ShadowCalls(yard.database, found[0].id, starts[-1].at))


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


def _trained_fingerprints(yard: Yard, submission: Submission) -> set[str]:
    """The fingerprints of the requests that the model was trained on, including those of adapters that it continues."""
    dataset = yard.journal.stages(submission.id).get("dataset")
    is_stored = dataset and dataset.key and yard.store.find(dataset.key)
    rows = read_rows(verified_folder(yard, str(dataset.key)) / TRAIN_FILE) if dataset and is_stored else ()
    parents = yard.submissions.find(id=spec_of(submission).continues_from or "")
    return {each for row in rows for each in fingerprints_taught(row)}.union(
        *(_trained_fingerprints(yard, each) for each in parents)
    )


def _disagreement(call: ShadowCall) -> dict[str, Any]:
    texts = call.texts or {}
    last_turn = next((message_text(turn) for turn in reversed(texts.get("messages", ()))), None)
    replies = {name: texts.get(name) for name in ("incumbent", "shadow", "error")}
    return {"id": call.reply_id, "prompt": last_turn, **replies}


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
    yard: Yard, id: str, actor: str, reason: str = "", canary: float | None = None, *, shadow: bool = False
) -> Alias:
    """Point the alias, which is the spec's name, at this version.

    A canary first gets that percentage of its requests. A shadow only gets a copy of each.
    """
    if shadow and canary is not None:
        raise InputError("A version is either a shadow or a canary. Choose one.")
    if shadow:
        return yard.aliases.start_shadow(id, actor, reason)
    if canary is None:
        return yard.aliases.promote(id, actor, reason, yard.settings.promotion.warm_seconds)
    if not 0 < canary < 100:
        raise InputError(f"A canary's share is a percentage above 0 and below 100, got {canary:g}.")
    return yard.aliases.start_canary(id, canary, actor, reason)


def rollback(yard: Yard, name: str, actor: str, reason: str = "") -> Alias:
    """End an alias's canary or shadow, or else take it one version further back."""
    return yard.aliases.roll_back(name, actor, reason, yard.settings.promotion.warm_seconds)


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
