"""Users' regular expressions, within limits of size and time."""

import math
import re

import regex

from modelyard.core.errors import InputError
from modelyard.datasets.record import BadRecordError

_MAX_CHARACTERS = 10_000
_MAX_EXPANDED = 100_000
_MAX_SECONDS = 2
# A `+`, or the least count in braces. In verbose mode that count may hold spaces and comments.
_REPEAT = re.compile(r"(?=\+|\{((?:[\d\s]|#.*)*))")


def compile_pattern(pattern: str) -> regex.Pattern[str]:
    if len(pattern) > _MAX_CHARACTERS:
        raise BadRecordError(
            f"'regex' is longer than the limit of {_MAX_CHARACTERS:,} characters. Shorten it."
        )
    if _most_items(pattern) > _MAX_EXPANDED:
        raise BadRecordError(
            f"the repeats in 'regex' may multiply to over the limit of {_MAX_EXPANDED:,} items. "
            "Use smaller counts, or split it into a list of patterns."
        )
    try:
        return regex.compile(pattern, cache_pattern=False)
    except Exception as error:  # for a malformed pattern, `regex` raises more than its own error
        raise BadRecordError(f"'regex' is not a regular expression: {error}.") from None


def is_found(pattern: str, reply: str) -> bool:
    try:
        return compile_pattern(pattern).search(reply, timeout=_MAX_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise InputError(
            f"The regex {pattern[:80]!r} ran past the limit of {_MAX_SECONDS} s, or out of memory, on one reply. "
            "Simplify it."
        ) from None


def _most_items(pattern: str) -> int:
    """An upper bound on a compiled pattern's size: `regex` copies what is repeated for each required repeat.

    Only the repeats of groups can nest. Without parsing, each of those is taken to enclose the whole pattern.
    """
    of_groups: list[int] = []
    of_atoms = [1]
    for repeat in _REPEAT.finditer(pattern):
        least = 1 if repeat[1] is None else int(re.sub(r"#.*|\s", "", repeat[1]).lstrip("0")[:12] or 0)
        before = pattern[repeat.start() - 1]
        (of_groups if before == ")" or before.isspace() else of_atoms).append(least + 1)
    return len(pattern) * max(of_atoms) * math.prod(of_groups)
