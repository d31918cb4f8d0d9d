"""Whether a shadow agrees with the incumbent often enough, and the fingerprints that tell which requests are new.

The lower bound on the rate of agreement stays valid however often it is checked. If each request agrees with
probability at most m, the likelihood ratio of any higher rate to m is a supermartingale, and so is its average over
rates spread evenly between m and 1. By Ville's inequality, the probability that this average ever reaches 1 / alpha
is at most alpha. The average falls as m grows, so the rates that it rules out form an interval.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from modelyard.chat.messages import is_empty_system, join_parts

_RATES = 200
# The rates to average over, each as a fraction of the way from m to 1.
_STEPS = [(step + 0.5) / _RATES for step in range(_RATES)]


def log_evidence(agreed: int, disagreed: int, minimum: float) -> float:
    """The log of the evidence that the rate of agreement is above `minimum`."""
    odds = (1 - minimum) / minimum
    logs = [agreed * math.log1p(step * odds) + disagreed * math.log1p(-step) for step in _STEPS]
    largest = max(logs)
    return largest + math.log(sum(math.exp(each - largest) for each in logs) / _RATES)


def is_proven(agreed: int, disagreed: int, minimum: float, alpha: float) -> bool:
    return log_evidence(agreed, disagreed, minimum) >= -math.log(alpha)


def lower_bound(agreed: int, disagreed: int, alpha: float) -> float:
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if is_proven(agreed, disagreed, middle, alpha) else (low, middle)
    return low


def fingerprint(request: Mapping[str, Any]) -> str:
    """A hash of all of a request's messages and tools, without case, spacing or the ids of calls."""
    turns = request.get("messages") or [{"role": "user", "content": request.get("prompt")}]
    *_, whole = _prefixes(_objects(turns), request.get("tools"))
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
    functions = sorted(_canonical(tool.get("function", tool)) for tool in _objects(tools))
    digest = hashlib.blake2b(_canonical(functions).encode(), digest_size=12)
    yield digest.hexdigest()
    for turn in turns:
        role, content = turn.get("role"), turn.get("content")
        if isinstance(content, list):
            content = join_parts(
                _canonical(part.get("text", part) if isinstance(part, dict) else part) for part in content
            )
        text = _canonical(content or "")
        if not is_empty_system({"role": role, "content": text}):
            called = _objects([call.get("function", call) for call in _objects(turn.get("tool_calls"))])
            calls = [(call.get("name"), _canonical(call.get("arguments") or {})) for call in called]
            digest.update(json.dumps(["system" if role == "developer" else role, text, calls]).encode())
            yield digest.hexdigest()


def _canonical(value: object) -> str:
    """Normalize case and spacing. JSON gets one spelling, whether it is given as text or already parsed."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = json.loads(value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return " ".join(text.casefold().split())


def _objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
