"""Holds a reply to a JSON schema with llguidance, which the transformers engine and vLLM both use."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from modelyard.core.errors import InputError
from modelyard.serving.engines.interface import EngineRequest

_OPTIONS = {
    # A model that wants to write prose writes white space until its tokens run out. The older llguidance in
    # llama.cpp and vLLM cannot bound it, as it repeats a `whitespace_pattern`, so the spacing is fixed.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # A keyword that no grammar can express is left to the check of the whole reply.
    "lenient": True,
}


class TokenBytes:
    """The bytes of each of a checkpoint's tokens. Reading them takes a second, so it waits for a need."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "tokenizer.json"
        self._tokenizer: LLTokenizer | None = None

    async def needed_by(self, request: EngineRequest) -> LLTokenizer | None:
        if request.json_schema is None and request.top_logprobs is None:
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
    return {**schema, "x-guidance": _OPTIONS}


def matcher_for(schema: Mapping[str, Any], tokenizer: LLTokenizer) -> LLMatcher:
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(with_options(schema)), log_level=0)
    if matcher.is_error():
        raise InputError(f"The JSON schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
    return matcher
