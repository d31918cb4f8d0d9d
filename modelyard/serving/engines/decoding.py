"""Decoding helpers that the engines share: stop words, incremental detokenizing, and JSON schema grammars."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from modelyard.chat.constraints import Grammar
from modelyard.core.errors import InputError
from modelyard.serving.engines.interface import EngineRequest

_CONTEXT_TOKENS = 8
_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"

_GUIDANCE_OPTIONS = {
    # With flexible white space, a model that wants to write prose writes white space until its tokens run out. The
    # older llguidance in llama.cpp and vLLM cannot bound that, because it repeats a `whitespace_pattern`, so the
    # spacing is fixed.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # A keyword that no grammar can express is left to the check of the whole reply.
    "lenient": True,
}


class StopWords:
    """Ends a reply before its first stop word, and holds back what may yet become one."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        self._held = ""
        self.stopped = False

    def advance(self, new: str, *, last: bool) -> str:
        """The text that can be sent, now that the reply has grown by `new`."""
        text = self._held + new
        if found := [at for word in self._words if (at := text.find(word)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        open_at = (at for at in range(len(text)) if any(word.startswith(text[at:]) for word in self._words))
        end = len(text) if last else next(open_at, len(text))
        self._held = text[end:]
        return text[:end]


class ReplyText:
    """Decodes a reply token by token, and holds back a character until all of its bytes have arrived."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # Some tokenizers drop the space of a text's first word, so the reply is decoded after its prompt.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        self._sent = len(decode(self._context))

    def advance(self, tokens: list[int], *, last: bool) -> str:
        """The text that is new since the last call. `tokens` is the whole reply so far."""
        text = self._decode(self._context + tokens)
        new = (text if last else text.rstrip(_PARTIAL_CHARACTER))[self._sent :]
        self._sent += len(new)
        return new


# Constraining a reply to a JSON schema or a grammar with llguidance, which the transformers engine and vLLM both use


class TokenBytes:
    """llguidance's tokenizer, which knows each token's bytes. It takes a second to load, so it is loaded lazily."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "tokenizer.json"
        self._tokenizer: LLTokenizer | None = None

    async def needed_by(self, request: EngineRequest) -> LLTokenizer | None:
        if request.constraint is None and request.top_logprobs is None:
            return None
        if self._tokenizer is None:
            self._tokenizer = await asyncio.to_thread(self._read, list(request.stop_tokens))
        return self._tokenizer

    def _read(self, end_tokens: list[int]) -> LLTokenizer:
        try:
            return LLTokenizer(self._file.read_text(encoding="utf-8"), eos_token=end_tokens)
        except ValueError as error:
            raise InputError(
                f"This model's tokenizer allows no JSON schema and no logprobs: {error}"
            ) from None


def with_options(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {**schema, "x-guidance": _GUIDANCE_OPTIONS}


def matcher_for(constraint: Mapping[str, Any] | Grammar, tokenizer: LLTokenizer) -> LLMatcher:
    if isinstance(constraint, Grammar):
        grammar = constraint.lark()
    else:
        grammar = LLMatcher.grammar_from_json_schema(with_options(constraint))
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if matcher.is_error():
        raise InputError(f"The JSON schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
    return matcher
