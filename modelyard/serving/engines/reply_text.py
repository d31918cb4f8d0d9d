"""Turns a growing reply's tokens into text that is safe to send."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 8
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class ReplyText:
    """Holds back half a character, and what may yet become a stop word."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop_words: Sequence[str]
    ) -> None:
        self._decode = decode
        self._stop_words = stop_words
        # Some tokenizers drop the space of a text's first word, so the reply is decoded after its prompt.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._start = self._sent = len(decode(self._context))
        self.stopped = False

    def advance(self, tokens: list[int], *, last: bool) -> str:
        """The text that is new since the last call. `tokens` is the whole reply so far."""
        text = self._decode(self._context + tokens)
        if not last:
            text = text.rstrip(_BROKEN)
        if found := [at for word in self._stop_words if (at := text.find(word, self._start)) >= 0]:
            self.stopped = True
            end = min(found)
        else:
            end = len(text) if last else self._safe_end(text)
        new, self._sent = text[self._sent : end], max(self._sent, end)
        return new

    def _safe_end(self, text: str) -> int:
        unsent = range(self._sent, len(text))
        open_at = (at for at in unsent if any(word.startswith(text[at:]) for word in self._stop_words))
        return next(open_at, len(text))
