"""Sequential tests of whether a canary is worse than the promoted version, valid however often they are run.

Errors. The evidence is the likelihood of both versions' outcomes under a prior on their error rates, divided by their
likelihood under the likeliest rates that are within the limit. If the true rates are within the limit, this ratio is
bounded by a martingale, so by Ville's inequality the probability that it ever reaches 1 / alpha is at most alpha. The
same test judges broken formats, among the requests that ask for one, and replies that are not JSON where the promoted
version's are.

Thumbs. Requests go to the canary at random. So if its replies get thumbs down at most twice as often, there is a
known bound on the chance that a given thumb down is on one of its replies. The test in `agreement` looks for a higher
rate.

Latency. Each of the canary's answers is paired with an earlier one of the promoted version, and loses if it is slower
than the limit allows. A canary within the limit loses at most half of its pairs, however the latencies are
distributed, so the test on votes in `sequential` applies. A second test compares the slowest of every seven answers,
whose median is about the 90th percentile.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modelyard.arena import agreement
from modelyard.arena.sequential import describe_test, log_evidence
from modelyard.registry.traffic import Call, Thumb

_PRIOR = (0.5, 4.0)  # a beta distribution: most error rates are low
_NOISE_SECONDS = 0.1
_PARTNERS = 32  # enough to find a reply of similar length, and few enough to have run under the same load
_TAIL = 7
_THUMBS_RATIO = 2
_MOSTLY_JSON = 0.9
_TESTS = 6
_GRID = 1 / (1 + np.exp(np.linspace(-20, 20, 8001)))  # from 0 to 1, and finest where a likelihood is sharpest


@dataclass(frozen=True)
class CanaryReview:
    requests: int
    errors: int
    suspicion: str | None
    """A figure that is over its limit so far, though that may be chance."""
    fault: str | None
    """What the tests have proven against the canary, if anything."""
    summary: str
    """What it was judged on, and what it was not."""


def review_canary(
    calls: Sequence[Call],
    thumbs: Sequence[Thumb],
    canary: str,
    share: float,
    max_extra_error_rate: float,
    max_latency_ratio: float,
    alpha: float,
) -> CanaryReview:
    """Judge a canary that gets `share` of the requests. `calls` are both versions', oldest first."""
    # Only the first call of a request is a random sample. A retry gets the requests that made another model fail.
    calls = [call for call in calls if not call.replayed and not call.shared]
    sides = [[call for call in calls if (call.submission == canary) == is_own] for is_own in (True, False)]
    failed = [[call.failed or call.form in ("empty", "refused") for call in side] for side in sides]
    broken = [[call.form == "broken" for call in side if call.form in ("kept", "broken")] for side in sides]
    no_json = [[call.form == "text" for call in side if call.form in ("json", "text")] for side in sides]
    if not no_json[1] or sum(no_json[1]) > (1 - _MOSTLY_JSON) * len(no_json[1]):
        no_json = [[], []]
    is_own = [thumb.submission == canary and not thumb.replayed for thumb in thumbs]
    own_ups = [thumb.up for thumb, own in zip(thumbs, is_own, strict=True) if own]
    other_downs = sum(not thumb.up for thumb in thumbs) - own_ups.count(False)
    findings = [
        *_extra_errors(failed, max_extra_error_rate, "requests failed"),
        *_extra_errors(broken, max_extra_error_rate, "replies to requests with a format or tools broke them"),
        *_extra_errors(no_json, max_extra_error_rate, "replies were not JSON"),
        *_extra_thumbs(own_ups.count(False), other_downs, share),
        *_extra_latency(list(_pairs(calls, canary)), max_latency_ratio),
    ]
    evidence, finding = max(findings, default=(-math.inf, None))
    evidence -= math.log(_TESTS)  # the tests share alpha
    fault = f"{finding} ({describe_test(evidence, alpha)})." if evidence >= -math.log(alpha) else None
    summary = _summary(failed[0], broken[0] + no_json[0], own_ups, has_peer=bool(sides[1]))
    return CanaryReview(len(failed[0]), sum(failed[0]), finding, fault, summary)


def _summary(failed: list[bool], broken: list[bool], ups: list[bool], *, has_peer: bool) -> str:
    judged = [f"As a canary it answered {failed.count(False)} of {len(failed)} requests."]
    unjudged = [] if has_peer else ["its latency, since the promoted version answered no request"]
    if broken:
        judged.append(f"It kept the format in {broken.count(False)} of {len(broken)} replies.")
    else:
        unjudged.append("formats, since no request asked for one")
    if ups:
        judged.append(f"It got {sum(ups)} thumbs up and {ups.count(False)} down.")
    unjudged.append(
        "what its replies say, beyond those thumbs" if ups else "what its replies say, since none got a thumb"
    )
    return f"{' '.join(judged)} Not judged: {'; '.join(unjudged)}."


def _extra_thumbs(own: int, others: int, share: float) -> Iterator[tuple[float, str]]:
    """Yield the log of the evidence and a finding, if too many of the thumbs down are on the canary's replies."""
    limit = _THUMBS_RATIO * share / (_THUMBS_RATIO * share + 1 - share)
    # One thumb is not enough: where thumbs are rare, it would delay a good canary for days.
    if own > max(1, limit * (own + others)):
        finding = f"It got {own} of the {own + others} thumbs down, with {share:.0%} of the requests"
        yield agreement.log_evidence(own, others, limit), finding


def _extra_errors(sides: list[list[bool]], limit: float, what: str) -> Iterator[tuple[float, str]]:
    """Yield the log of the evidence and a finding, if the canary's error rate is over the other's plus `limit`."""
    own, promoted = sides
    usual = sum(promoted) / max(1, len(promoted))
    if sum(own) <= (usual + limit) * len(own):
        return
    # The observed rates are beyond the limit, so the likeliest rates within it lie on its boundary.
    rates = (1 - limit) * _GRID
    likeliest, under_prior = np.zeros_like(rates), 0.0
    for failed, rate in ((own, rates + limit), (promoted, rates)):
        errors, answers = sum(failed), len(failed) - sum(failed)
        likeliest += errors * np.log(rate) + answers * np.log1p(-rate)
        under_prior += _log_beta(_PRIOR[0] + errors, _PRIOR[1] + answers) - _log_beta(*_PRIOR)
    finding = f"{sum(own)} of its {len(own)} {what}, against {usual:.1%} of the promoted version's"
    yield under_prior - float(likeliest.max()), finding


def _extra_latency(pairs: list[tuple[float, float]], limit: float) -> Iterator[tuple[float, str]]:
    """Yield the log of the evidence and a finding for each latency test in which the canary lost most comparisons."""
    for size, what in ((1, "Its reply"), (_TAIL, f"The slowest of every {_TAIL} of its replies")):
        groups = len(pairs) // size
        own, promoted = np.reshape(pairs[: groups * size], (groups, size, 2)).max(axis=1).T
        lost = int((own > limit * promoted + _NOISE_SECONDS).sum())
        if lost > groups - lost:
            slower = f"took over {limit:g} times as long as the promoted version's"
            finding = f"{what} {slower} in {lost} of {groups} comparisons, allowing for length"
            yield log_evidence(groups - lost, lost), finding


def _pairs(calls: Sequence[Call], canary: str) -> Iterator[tuple[float, float]]:
    """Pair the latency of each canary answer with that of the promoted version's recent answer closest in length.

    No answer is used twice.
    """
    partners: deque[tuple[int, float]] = deque(maxlen=_PARTNERS)
    for call in calls:
        length = max(1, call.characters or 0)
        if call.failed or call.form == "refused":
            continue
        if call.submission != canary:
            partners.appendleft((length, call.seconds))
        elif partners:
            gaps = [abs(other - length) for other, _ in partners]
            other, seconds = partners[closest := gaps.index(min(gaps))]
            del partners[closest]
            # A longer reply may take proportionally longer. A shorter one need not be quicker, since reading the
            # prompt takes time too.
            yield call.seconds / max(1, length / other), seconds


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
