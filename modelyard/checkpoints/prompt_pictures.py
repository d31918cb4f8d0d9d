"""The pictures of a prompt, in the form that each engine takes. The gate and the endpoint both send them from here."""

import io
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any, Self

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message, Tool
from modelyard.chat.pictures import data_url, picture_urls
from modelyard.chat.sight import Sight, Square


@dataclass(frozen=True)
class PromptPictures:
    """Goes with a prompt's ids, in which each picture has all of its tokens.

    vLLM and llama.cpp write those tokens themselves, so the methods below shorten the ids for them. The ids may go on
    beyond the prompt, as they do when a reply has been begun.
    """

    encoder: ChatEncoder
    files: tuple[bytes, ...] = field(repr=False)
    """Each picture as a PNG file, upright and at the size at which the model sees it."""
    short_ids: Sequence[int]
    """The prompt's ids with one placeholder for each picture."""
    length: int
    """How many ids the prompt has with all of its pictures' tokens."""

    @classmethod
    def of(
        cls,
        encoder: ChatEncoder,
        messages: Sequence[Message],
        tools: list[Tool] | None,
        length: int,
        variables: Mapping[str, Any] | None = None,
    ) -> Self | None:
        """The pictures of a prompt of `length` ids, or None if it has none. A broken one is found out here."""
        if not (urls := picture_urls(messages)):
            return None
        assert encoder.sight is not None
        files = []
        for number, url in enumerate(urls, 1):
            picture = encoder.sight.prepare(encoder.picture(url), f"Picture {number} of the prompt")
            picture.save(file := io.BytesIO(), "PNG", compress_level=1)
            files.append(file.getvalue())
        return cls(
            encoder, tuple(files), encoder.ids_of(encoder.prompt_text(messages, tools, variables)), length
        )

    @property
    def sight(self) -> Sight:
        assert self.encoder.sight is not None
        return self.encoder.sight

    def for_vllm(self, ids: Sequence[int]) -> dict[str, Any]:
        """The fields of a request to vLLM's route that takes ids and pictures together."""
        parts = [{"type": "image_url", "url": data_url(file)} for file in self.files]
        return {"token_ids": [*self.short_ids, *ids[self.length :]], "content_parts": parts}

    def for_llama_cpp(self, ids: Sequence[int | str], marker: str) -> dict[str, Any]:
        """llama.cpp's `prompt`. With pictures it takes only text, in which its server's `marker` stands for each."""
        start = self.encoder.text("")  # llama.cpp adds the start token itself
        short = self.short_ids[len(start) :] if self.short_ids[: len(start)] == start else self.short_ids
        text = _text_of([*short, *ids[self.length :]], self.encoder)
        # It writes the tokens that open and close a picture, but not the empty lines that Gemma has around them.
        written = f"\n\n{marker}\n\n" if isinstance(self.sight, Square) else marker
        return {
            "prompt_string": text.replace(self.sight.plain_text, written),
            "multimodal_data": [b64encode(file).decode() for file in self.files],
        }


def _text_of(ids: Sequence[int | str], encoder: ChatEncoder) -> str:
    """Text that llama.cpp reads as these ids.

    It takes every spelling of a control token for that token. So where someone has only typed one, an invisible
    space is put into it, and it stays text.
    """
    added, spellings = _added_tokens(encoder)
    pieces: list[Any] = [added.get(id, id) if isinstance(id, int) else id for id in ids]
    texts: list[str] = []
    for is_text, (*run,) in groupby(pieces, lambda piece: isinstance(piece, str)):
        texts += run if is_text else [spellings.sub(_with_invisible_space, encoder.decode(run))]
    return "".join(texts)


def _with_invisible_space(typed: re.Match[str]) -> str:
    return f"{typed[0][0]}\u200b{typed[0][1:]}"


@lru_cache(maxsize=4)
def _added_tokens(encoder: ChatEncoder) -> tuple[dict[int, str], re.Pattern[str]]:
    added = {id: token.content for id, token in encoder.tokenizer.get_added_tokens_decoder().items()}
    return added, re.compile("|".join(re.escape(text) for text in added.values() if len(text.strip()) > 1))
