"""What a classifier reads of a conversation, and how replies become its labels.

Training, the gate and serving all come here, so they cannot disagree.
"""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, Literal, Self

from pydantic import Field
from pydantic_core import from_json

from modelyard.chat.messages import Message, message_text
from modelyard.chat.vocabulary import read_object, read_tokenizer
from modelyard.core.formats import Stored
from modelyard.core.schema import Section

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER_FILE = "classifier_config.json"
POOLING_FILE = "1_Pooling/config.json"
PROMPTS_FILE = "config_sentence_transformers.json"

_SHARED_LINE_SHARE = 0.9
_LEAST_PROMPTS = 8  # fewer could share a line by chance
_SHORT_SYSTEM_CHARACTERS = 200
_MOST_TOKEN_CHARACTERS = 32


# Labels. A label is a whole reply: a text, a JSON value, or tool calls written as JSON.


def label_text(reply: Mapping[str, Any]) -> str:
    if not (calls := [call["function"] for call in reply.get("tool_calls") or ()]):
        return message_text(reply).strip()
    written = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in calls]
    return json.dumps(written[0] if len(written) == 1 else written, ensure_ascii=False)


def label_key(reply: Mapping[str, Any]) -> str:
    """A text that is equal for replies which differ only in how their JSON is spaced and ordered."""
    text = label_text(reply)
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            value = from_json(text, allow_inf_nan=False)
            if len(reply.get("tool_calls") or ()) > 1:  # parallel calls have no order
                value.sort(key=_canonical)
            return _canonical(value)
    return text


def _canonical(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


class Label(Section):
    text: str
    """The reply, as the dataset most often spells it."""
    is_call: bool = False
    """Whether `text` stands for tool calls."""


# The text to classify.


class TextRule(Section):
    """What to leave out of a conversation, because it says nothing about the label.

    An encoder follows no instructions. The long prompt that a hosted model needed would only drown the few words
    that differ from row to row, or push them out of the context.
    """

    reads_system: bool = False
    shared_lines: list[str] = Field(default_factory=list)
    opening: str = ""
    """What every text begins with, once the shared lines are gone."""
    ending: str = ""

    @classmethod
    def learn(cls, prompts: Sequence[Sequence[Message]]) -> Self:
        distinct = {(_joined(prompt, system=True), _joined(prompt, system=False)) for prompt in prompts}
        if len(distinct) < _LEAST_PROMPTS:
            return cls(reads_system=len({said for _, said in distinct}) < len(distinct))
        counts = Counter(line for texts in distinct for line in set(_lines("\n".join(texts))))
        shared = {line for line, count in counts.items() if count >= _SHARED_LINE_SHARE * len(distinct)}
        systems = ["".join(set(_lines(system)) - shared) for system, _ in distinct]
        # What varies in a system prompt is read if it is a detail, such as a customer's plan, or if it differs in
        # most rows. A few long versions of one set of instructions are neither.
        kinds = set(systems) - {""}
        reads_system = bool(kinds) and (
            median(map(len, kinds)) <= _SHORT_SYSTEM_CHARACTERS or 2 * len(kinds) > len(distinct)
        )
        if (
            not reads_system
        ):  # the rule is exported with the model, so it keeps no more of the prompt than it needs
            shared &= {line for _, said in distinct for line in _lines(said)}
        rule = cls(reads_system=reads_system, shared_lines=sorted(shared))
        texts = list({rule.text(prompt) for prompt in prompts})
        if len(texts) < _LEAST_PROMPTS:
            return rule
        opening = _shared_opening(texts)
        ending = _shared_opening([text.removeprefix(opening)[::-1] for text in texts])[::-1]
        return rule.model_copy(update={"opening": opening, "ending": ending})

    def text(self, prompt: Sequence[Message]) -> str:
        system = _joined(prompt, system=True) if self.reads_system else ""
        lines = _lines(f"{system}\n{_joined(prompt, system=False)}")
        text = "\n".join(line for line in lines if line not in self._shared)
        return text.removeprefix(self.opening).removesuffix(self.ending)

    @cached_property
    def _shared(self) -> frozenset[str]:
        return frozenset(self.shared_lines)


def _joined(prompt: Sequence[Message], *, system: bool) -> str:
    turns = (turn for turn in prompt if (turn["role"] == "system") == system)
    return "\n".join(
        " ".join([message_text(turn), *(call["function"]["name"] for call in turn.get("tool_calls", ()))])
        for turn in turns
    )


def _lines(text: str) -> Iterable[str]:
    return filter(None, map(str.strip, text.splitlines()))


def _shared_opening(texts: Sequence[str]) -> str:
    """The whole words that all the texts begin with."""
    first, last = min(texts), max(texts)
    length = next((at for at, letter in enumerate(first) if letter != last[at]), len(first))
    found = re.match(r"(?s).*\W", first[:length])
    return found[0] if found else ""


# An encoder's tokenizer, with what its repository says about how to use it.


class Embedding(Section):
    """How an encoder turns a text into one vector."""

    pooling: Literal["mean", "cls"] = "mean"
    prefix: str = ""
    """What the encoder was trained to see before a text, such as "query: "."""
    max_length: int

    @classmethod
    def stated_by(cls, model: Path, max_length: int) -> Self:
        """Read sentence-transformers' files. Without them the tokens are averaged, which suits most encoders."""
        pooling, stated = read_object(model / POOLING_FILE), read_object(model / PROMPTS_FILE)
        is_cls = pooling.get("pooling_mode_cls_token") or pooling.get("pooling_mode") == "cls"
        prompts = {str(name).lower(): text for name, text in (stated.get("prompts") or {}).items()}
        names = ("classification", str(stated.get("default_prompt_name")).lower(), "query")
        prefix = next((prompts[name] for name in names if prompts.get(name)), "")
        return cls(pooling="cls" if is_cls else "mean", prefix=prefix, max_length=max_length)


class TextTokenizer:
    """Turns texts into an encoder's ids. Safe to share between threads."""

    def __init__(self, folder: Path, embedding: Embedding) -> None:
        self._tokenizer = read_tokenizer(folder)
        self._tokenizer.encode_special_tokens = True  # a typed "[SEP]" is plain text
        self._embedding, self._folder = embedding, folder
        self.vocabulary_size: int = self._tokenizer.get_vocab_size()

    def save(self, folder: Path) -> None:
        self._tokenizer.save(str(folder / "tokenizer.json"))
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if (self._folder / name).exists():
                shutil.copyfile(self._folder / name, folder / name)

    def whole(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(self._embedding.prefix + text).ids)

    def ids(self, text: str) -> list[int]:
        """The ids that the encoder is given. A text that is too long loses its middle."""
        limit = self._embedding.max_length
        if len(text) > 2 * (reach := limit * _MOST_TOKEN_CHARACTERS):
            text = f"{text[:reach]} {text[-reach:]}"
        ids = self.whole(text) or [0]
        return ids if len(ids) <= limit else ids[: limit // 2] + ids[limit // 2 - limit :]


class ClassifierConfig(Stored):
    """All that a classifier needs beside its weights and its tokenizer."""

    labels: list[Label]
    """In the order of the head's outputs."""
    embedding: Embedding
    rule: TextRule

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls.read(folder / CLASSIFIER_FILE)
