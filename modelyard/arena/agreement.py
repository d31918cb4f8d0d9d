"""The statistics of a takeover: what share of an alias's traffic a successor has earned, and when it has lost it.

**The test.** If each request agrees with probability at most m, the likelihood ratio of any higher rate to m is a
supermartingale, and so is its average over rates spread evenly between m and 1. By Ville's inequality, the
probability that this average ever reaches 1 / alpha is at most alpha, however often it is checked.

**Thresholds.** In a cascade, a request disagrees only if the successor is both confident enough and wrong. Loosening
the threshold can only add disagreements, so a threshold that passes the test passes it for every stricter one. To
prove any threshold that is too loose, the strictest of those must therefore pass. That is one test, so all thresholds
together cost one alpha.

**Weights.** After a takeover, a local reply is compared with probability p, the audit rate, and a deferred one always.
An audit then has the weight 1, and a deferred request the weight p. If a request would multiply the evidence by f,
an audit multiplies it by 1 + p (f - 1) on average, and a deferred request by f ** p, which is never more. So the
evidence is still a supermartingale, although the requests that are compared are a biased sample.

**The change detector** is Page's CUSUM of the same kind of likelihood ratio. It can only leave zero on a
disagreement, and by Ville's inequality each such excursion has a small chance to reach the limit.
"""

import hashlib
import json
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from modelyard.chat.messages import is_empty_system, join_parts
from modelyard.chat.pictures import part_url, stored_url
from modelyard.registry.successors import Novelty, ShadowCall
from modelyard.serving.api_requests import Demands
from modelyard.serving.apis import as_objects

if TYPE_CHECKING:
    from modelyard.serving.client import Reply

_RATES = 200
# The rates to average over, each as a fraction of the way from m to 1.
_STEPS = [(step + 0.5) / _RATES for step in range(_RATES)]
_CURVE_POINTS = 20
_MIN_SHARE = 0.1
_NEARLY_ALL = 0.9
_ENOUGH_DISAGREEMENTS = 75
AUDITS_PER_ALPHA = 10_000
"""A successor at its minimum is wrongly handed back within this many audits with a probability of at most alpha."""
# The detector watches for two rises in the rate of disagreement: a small one that takes long to show, and a large one.
_RISES = (1.5, 3)
_MAX_CONTEXTS = 1000
_REQUESTS_FOR_A_CONTEXT = 5


def log_evidence(agreed: float, disagreed: float, minimum: float) -> float:
    """The log of the evidence that the rate of agreement is above `minimum`."""
    odds = (1 - minimum) / minimum
    logs = [agreed * math.log1p(step * odds) + disagreed * math.log1p(-step) for step in _STEPS]
    largest = max(logs)
    return largest + math.log(sum(math.exp(each - largest) for each in logs) / _RATES)


def is_proven(agreed: float, disagreed: float, minimum: float, alpha: float) -> bool:
    return log_evidence(agreed, disagreed, minimum) >= -math.log(alpha)


def lower_bound(agreed: float, disagreed: float, alpha: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if is_proven(agreed, disagreed, middle, alpha) else (low, middle)
    return low


class Outcome(NamedTuple):
    """How the successor's reply to one request compares with the incumbent's."""

    confidence: float | None
    """None if a cascade would defer the request whatever its threshold."""
    agrees: bool
    weight: float = 1


@dataclass(frozen=True)
class Point:
    """What a cascade does at one threshold."""

    threshold: float
    share: float
    """The share of requests that the successor answers."""
    agreement: float
    """Among all replies. Those of the incumbent agree."""
    agreement_low: float
    local_agreement: float | None
    """Among the successor's replies."""


def rounded(confidence: float) -> float:
    """Round a confidence down to a threshold. These get finer towards 1, where a chat model's confidences crowd,
    and towards 0, where those of long replies do.
    """
    distance = max(min(confidence, 1 - confidence), 1e-11)
    scale: int = 10 ** max(3, 1 - math.floor(math.log10(distance)))
    return math.floor(min(confidence, 1) * scale) / scale


@dataclass
class Tally:
    """Outcomes summed by confidence, so that it stays small however many there are."""

    total: float = 0
    levels: dict[float, tuple[float, float]] = field(default_factory=dict)
    """The weight of the replies that agreed and disagreed, for each rounded confidence."""

    @classmethod
    def of(cls, outcomes: Iterable[Outcome]) -> "Tally":
        tally = cls()
        for outcome in outcomes:
            tally.add(outcome)
        return tally

    def add(self, outcome: Outcome) -> None:
        confidence, agrees, weight = outcome
        self.total += weight
        if confidence is not None and weight:
            agreed, disagreed = self.levels.get(level := rounded(confidence), (0, 0))
            self.levels[level] = (agreed + weight, disagreed) if agrees else (agreed, disagreed + weight)

    def local(self, threshold: float) -> tuple[float, float]:
        """The weight of the replies that reach the threshold and agree, and of those that reach it and disagree."""
        reached = [weights for level, weights in self.levels.items() if level >= threshold]
        return sum(agreed for agreed, _ in reached), sum(disagreed for _, disagreed in reached)

    def share(self, threshold: float) -> float:
        return sum(self.local(threshold)) / self.total if self.total else 0

    def at(self, threshold: float, alpha: float) -> Point:
        """There must be at least one outcome."""
        agreed, disagreed = self.local(threshold)
        low = lower_bound(self.total - disagreed, disagreed, alpha)
        among_local = agreed / (agreed + disagreed) if agreed + disagreed else None
        return Point(threshold, self.share(threshold), 1 - disagreed / self.total, low, among_local)

    def curve(self, alpha: float) -> list[Point]:
        """Share against agreement, from strict to loose, in even steps of the share."""
        by_step = {
            math.ceil(_CURVE_POINTS * (agreed + disagreed) / self.total - 1e-9): level
            for level, agreed, disagreed in self._running_sums()
        }
        return [self.at(level, alpha) for level in by_step.values()]

    def proves(self, threshold: float, minimum: float, alpha: float) -> bool:
        _, disagreed = self.local(threshold)
        return is_proven(self.total - disagreed, disagreed, minimum, alpha)

    def proven(self, minimum: float, alpha: float) -> float | None:
        """The threshold to serve with, if the test proves one."""
        sums = self._running_sums()
        passed = bisect_left(
            sums, True, key=lambda each: not is_proven(self.total - each[2], each[2], minimum, alpha)
        )
        return _worth_serving(sums[:passed])

    def is_ready(self, threshold: float, minimum: float) -> bool:
        """Whether a cascade should start at this threshold, rather than stay a shadow and earn a looser one.

        Once it starts, evidence on its own replies comes only at the audit rate. So it waits until it has nearly all
        of the share that these rates would earn with unlimited evidence, or until it has `enough_requests`.
        """
        allowed = [each for each in self._running_sums() if each[2] <= (1 - minimum) * self.total]
        best, share = _worth_serving(allowed), self.share(threshold)
        has_nearly_all = best is None or share >= _NEARLY_ALL * self.share(best)
        return share >= _MIN_SHARE and (has_nearly_all or self.total >= enough_requests(minimum))

    def _running_sums(self) -> list[tuple[float, float, float]]:
        """Each threshold, from strict to loose, with what `local` gives for it."""
        sums, agreed, disagreed = [], 0.0, 0.0
        for level, weights in sorted(self.levels.items(), reverse=True):
            agreed, disagreed = agreed + weights[0], disagreed + weights[1]
            sums.append((level, agreed, disagreed))
        return sums


def _worth_serving(allowed: Sequence[tuple[float, float, float]]) -> float | None:
    """The loosest of these thresholds, short of any last stretch in which the successor is more often wrong than
    right. The minimum has room for some wrong replies, but that is no reason to serve ones that are known to be.
    """
    lead, threshold = max(((agreed - wrong, -level) for level, agreed, wrong in allowed), default=(0, 0))
    return -threshold if lead > 0 else None


def enough_requests(minimum: float) -> int:
    """After this many comparisons, the test admits about 70% of the disagreements that the minimum allows. Halving
    the rest would take over four times as many.
    """
    return round(_ENOUGH_DISAGREEMENTS / (1 - minimum))


@dataclass
class Excursion:
    """One CUSUM, and what it has seen since it was last at zero."""

    log_ratio: float = 0
    total: float = 0
    disagreed: float = 0


@dataclass
class Detector:
    """Notices when an alias's agreement has fallen under its minimum, however long it was above it before."""

    minimum: float
    alpha: float
    excursions: list[Excursion] = field(default_factory=lambda: [Excursion() for _ in _RISES])
    alarm: Excursion | None = None
    """The excursion that reached its limit. It stays set."""

    def add(self, agrees: bool, weight: float = 1) -> None:
        """Count a reply that a caller got. A deferred one agrees."""
        allowed = 1 - self.minimum
        for place, rise in enumerate(() if self.alarm else _RISES):
            rate, run = min(rise * allowed, 1 - self.minimum / (1 + rise)), self.excursions[place]
            run.log_ratio += weight * math.log((1 - rate) / self.minimum if agrees else rate / allowed)
            run.total, run.disagreed = run.total + weight, run.disagreed + weight * (not agrees)
            # On average `allowed` of the audits start an excursion, each at a likelihood ratio of rate / allowed.
            if run.log_ratio >= math.log(AUDITS_PER_ALPHA * rate * len(_RISES) / self.alpha):
                self.alarm = run
            elif run.log_ratio <= 0:
                self.excursions[place] = Excursion()


@dataclass
class Evidence:
    """All that the comparisons of one trial have shown, before its takeover and since."""

    traffic: Tally = field(default_factory=Tally)
    new: Tally = field(default_factory=Tally)
    """The requests that the successor was not trained on, and had not been sent before."""
    compared: int = 0
    agreed: int = 0
    failed: int = 0
    new_requests: int = 0
    new_agreed: int = 0
    trained_on: int = 0
    audits: int = 0
    audits_agreed: int = 0
    audits_failing: int = 0
    """How many audits in a row have had no reply from the incumbent."""
    by_predecessor: float = 0
    """The weight of the requests that an earlier successor answered while this one was a shadow."""
    contexts: dict[str, int] = field(default_factory=dict)
    """How many requests it had as a shadow with each system prompt and set of tools."""
    unproven_at: float = 0
    """When a request last came with a system prompt or tools that it was not proven on."""
    detector: Detector | None = None
    took_over_at: float = 0

    def add(self, call: ShadowCall, novelty: Novelty) -> None:
        if call.serving and call.local:
            self.audits_failing = 0 if call.weight else self.audits_failing + 1
        elif call.serving and not call.weight:
            self.unproven_at = call.at
        # While audits fail, deferred requests alone would hide every mistake in the local replies.
        if call.serving and (self.audits_failing or not call.weight):
            return
        self.traffic.add(outcome := Outcome(call.confidence, call.agrees, call.weight))
        self.compared += 1
        self.agreed += call.agrees
        self.failed += call.shadow_seconds is None
        self.trained_on += novelty == "trained"
        if novelty == "new":
            self.new.add(outcome)
            self.new_requests += 1
            self.new_agreed += call.agrees
        if not call.serving:
            self.by_predecessor += call.weight * call.local
            if call.context and (call.context in self.contexts or len(self.contexts) < _MAX_CONTEXTS):
                self.contexts[call.context] = self.contexts.get(call.context, 0) + 1
        elif self.detector and call.at >= self.took_over_at:
            self.audits += call.local
            self.audits_agreed += call.local and call.agrees
            self.detector.add(call.agrees or not call.local, call.weight)

    def proven(self, minimum: float, alpha: float) -> float | None:
        """The threshold that is proven both on all traffic and on the new requests.

        Agreement on all traffic could hide that the successor only repeats its training data, and agreement on new
        requests could hide that it is wrong on the frequent ones. A wrong takeover must pass a test whose claim is
        false, so each of the two tests may use the whole of alpha.
        """
        on_all, on_new = self.traffic.proven(minimum, alpha), self.new.proven(minimum, alpha)
        return None if on_all is None or on_new is None else max(on_all, on_new)

    def proven_contexts(self) -> list[str] | None:
        """None if most requests had a system prompt of their own, which is then part of the question."""
        usual = {each: count for each, count in self.contexts.items() if count >= _REQUESTS_FOR_A_CONTEXT}
        return sorted(usual) if 2 * sum(usual.values()) >= self.compared else None


def flaw_of(reply: "Reply", request: dict[str, Any]) -> str | None:
    """Why a successor's reply must not reach the caller. Its calls must fit their tools, strict or not."""
    demands = Demands.of(request)
    names = {call["function"]["name"] for call in reply.message.get("tool_calls", ())}
    if demands.parameters and (unknown := names - demands.parameters.keys()):
        return f"The reply calls {min(unknown)!r:.80}, which the request did not offer."
    return reply.problem(request) or replace(demands, strict=frozenset(demands.parameters)).problem(
        reply.message
    )


def confidence_of(reply: "Reply", request: dict[str, Any]) -> float | None:
    """The probability that the successor gave its reply, or None if a cascade must defer the request anyway."""
    logprobs = [token.get("logprob") for token in reply.logprobs]
    if not logprobs or not reply.ended_by_itself or flaw_of(reply, request):
        return None
    total = sum(each if isinstance(each, int | float) else -math.inf for each in logprobs)
    return math.exp(min(total, 0)) if total < math.inf else None


def context_of(request: Mapping[str, Any]) -> str:
    """A hash of a request's system prompt and tools, which say what the task is."""
    system = [
        turn for turn in as_objects(request.get("messages")) if turn.get("role") in ("system", "developer")
    ]
    *_, whole = _prefixes(system, request.get("tools"))
    return whole


def fingerprint(request: Mapping[str, Any]) -> str:
    """A hash of all of a request's messages and tools, without case, spacing or the ids of calls."""
    turns = request.get("messages") or [{"role": "user", "content": request.get("prompt")}]
    *_, whole = _prefixes(as_objects(turns), request.get("tools"))
    return whole


def fingerprints_taught(row: Mapping[str, Any]) -> Iterator[str]:
    """The fingerprint of each request that a dataset's row answers. For a chat, that is each of its prefixes.

    The prefixes without the system prompt count too, since a spec may have added one that callers do not send.
    """
    turns = row.get("prompt") or row.get("messages") or [{"role": "user", "content": row["text"]}]
    yield from _prefixes(turns, row.get("tools"))
    if turns[0]["role"] == "system":
        yield from _prefixes(turns[1:], row.get("tools"))


def _prefixes(turns: Sequence[Mapping[str, Any]], tools: object) -> Iterator[str]:
    """Hash the tools, and then the tools with each prefix of the turns. Requests and rows must hash alike."""
    functions = sorted(_canonical(tool.get("function", tool)) for tool in as_objects(tools))
    digest = hashlib.blake2b(_canonical(functions).encode(), digest_size=12)
    yield digest.hexdigest()
    for turn in turns:
        role, content = turn.get("role"), turn.get("content")
        if isinstance(content, list):
            content = join_parts(map(_canonical_part, content))
        text = _canonical(content or "")
        if not is_empty_system({"role": role, "content": text}):
            called = as_objects([call.get("function", call) for call in as_objects(turn.get("tool_calls"))])
            calls = [(call.get("name"), _canonical(call.get("arguments") or {})) for call in called]
            digest.update(json.dumps(["system" if role == "developer" else role, text, calls]).encode())
            yield digest.hexdigest()


def _canonical_part(part: object) -> str:
    if (url := part_url(part)) is not None:  # a request has the file, and a row has its hash
        return stored_url(url)
    return _canonical(part.get("text", part) if isinstance(part, dict) else part)


def _canonical(value: object) -> str:
    """Normalize case and spacing. JSON gets one spelling, whether it is given as text or already parsed."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = json.loads(value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return " ".join(text.casefold().split())
