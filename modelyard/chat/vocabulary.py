"""Loads a model's tokenizer and special tokens, and keeps typed text from being encoded as a control token.

Only the template may write a control token. One that someone typed gets a mark after its first character, so the
tokenizer does not recognise it. The tokenizer's normalizer, which runs next, removes the mark, and what is left is
split like any other text.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from modelyard.chat.config import Digests
from modelyard.chat.sight import PROCESSOR_FILES, AnySight, published_sight
from modelyard.core.errors import InputError
from modelyard.core.formats import Stored

MARK = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's internal use
_UNUSABLE = re.compile(f"[{MARK}\ud800-\udfff]")
_MARKUP = re.compile(r"[<\[]\S.*[>\]]")

Pieces = dict[str, list[int]]
"""A cache of the ids of encoded text, for callers that encode many prefixes of one conversation."""

_SAVED_FILE = "chat_format.json"
# Older folders name no special tokens, and rely on the defaults of their tokenizer's class.
_USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


# Escaping control tokens


class Shield:
    """Escapes the given tokens with `MARK`, wherever they appear in a string, a list or a dict."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # A model can have thousands of these, which is too slow as one pattern.
        groups: dict[str, list[str]] = {}
        for token in tokens:
            if len(token) > 1:
                groups.setdefault(token[:2], []).append(token)
        self._by_opening = {opening: tuple(group) for opening, group in groups.items()}
        openings = (f"{re.escape(first)}(?={re.escape(second)})" for first, second in map(tuple, groups))
        self._opening = re.compile("|".join(openings) or "(?!)")

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._opening.sub(self._mark, _UNUSABLE.sub("\ufffd", value))
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value

    def _mark(self, match: re.Match[str]) -> str:
        text, at = match.string, match.start()
        return match[0] + MARK if text.startswith(self._by_opening[text[at : at + 2]], at) else match[0]


class ControlTokenizer:
    """Encodes rendered text, in which only unmarked control tokens count. Never changes its tokenizer."""

    def __init__(self, tokenizer: Tokenizer, template: str, unknown: str | None) -> None:
        self._tokenizer = tokenizer
        self._unknown = unknown
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token.content for token in added.values() if token.special}
        # Qwen's <tool_call> is not marked special, yet it steers the model. Gemma's <table> is an ordinary word.
        self.controls: dict[int, str] = {
            id: token.content
            for id, token in added.items()
            if token.special or (_MARKUP.fullmatch(token.content) and token.content in template)
        }
        self._cuts = {
            token.content
            for token in added.values()
            if not (token.lstrip or token.single_word or (token.normalized and tokenizer.normalizer))
        }

    def encode(self, text: str) -> list[int]:
        tokenizer = self._unmarking if MARK in text else self._tokenizer
        encoding = tokenizer.encode(text, add_special_tokens=False)
        ids: list[int] = encoding.ids
        for index in reversed([index for index, id in enumerate(ids) if id in self.controls]):
            token = self.controls[ids[index]]
            start, end = encoding.token_to_chars(index) or (0, len(text))
            # A Unigram model finds the token again among its own pieces, and NFKC makes one from look-alikes.
            if token not in text[start:end] and token != self._unknown:
                ids[index : index + 1] = [part.id for one in token for part in tokenizer.model.tokenize(one)]
        return ids

    def encode_in_pieces(self, text: str, cut: str, seen: Pieces) -> list[int]:
        """Splits the text before each `cut` and encodes the pieces, reusing those in `seen`.

        This gives the same ids as `encode`, because no token spans an added token such as `cut`.
        """
        if cut not in self._cuts:
            return self.encode(text)
        first, *rest = text.split(cut)
        ids: list[int] = []
        for piece in (first, *(cut + part for part in rest)):
            if piece not in seen:
                seen[piece] = self.encode(piece)
            ids += seen[piece]
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that follows other text, so without the space that some tokenizers put first."""
        for anchor in ("\n", "0", "a", "."):
            before, ids = self.encode(anchor), self.encode(anchor + text)
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode(text)

    @cached_property
    def _unmarking(self) -> Tokenizer:
        layout = json.loads(self._tokenizer.to_str())
        steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}, layout["normalizer"]]
        layout["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        for token in layout["added_tokens"]:
            if token["id"] in self.controls:
                token["normalized"] = False
        return Tokenizer.from_str(json.dumps(layout))


# Reading and saving the tokenizer of a Hugging Face folder


class _SavedFormat(Stored):
    """What a saved tokenizer needs beyond transformers' files."""

    stop_ids: list[int]
    """An adapter's folder has no generation_config.json to name these."""
    template_variables: dict[str, Any] = Field(default_factory=dict)
    omitted: Digests = Field(default_factory=dict)
    sight: AnySight | None = Field(None, exclude_if=lambda sight: sight is None)
    """Only the file of a model that sees has this key, which is how `sees` tells."""


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    named: dict[str, str]
    """The special tokens by the names that templates use. `eos_token` and `pad_token` are always present."""
    start: str
    """What the tokenizer puts before any text, if anything."""
    stop_ids: tuple[int, ...]
    settings: dict[str, Any]
    template_variables: dict[str, Any] | None
    """The variables that the tokenizer was saved with, or None in a folder that modelyard did not write."""
    omitted: Digests
    """The parts of a prompt that the model was trained without."""
    sight: AnySight | None
    """How the model sees, if it was published or saved as one that does."""

    @classmethod
    def load(cls, folder: Path, model: Path) -> "Vocabulary":
        """The tokenizer in `folder`. Where that is an adapter's, `model` adds its stop tokens."""
        settings = _read_settings(folder) or _read_settings(model)
        config = read_object(model / "config.json")
        tokenizer = read_tokenizer(folder, model)
        named = _named_tokens(tokenizer, settings)
        saved = _SavedFormat.read(folder / _SAVED_FILE) if (folder / _SAVED_FILE).is_file() else None
        declared = _declared_stops(saved, (folder, model), config, tokenizer)
        if declared:
            named.setdefault("eos_token", str(tokenizer.id_to_token(declared[0])))
        for role, names in _USUAL_NAMES.items():
            for name in names:
                if tokenizer.token_to_id(name) is not None:
                    named.setdefault(role, name)
        if "eos_token" not in named:
            raise InputError(f"{folder} names no end token. Set eos_token in its tokenizer_config.json.")
        named.setdefault("pad_token", named["eos_token"])
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens([name for name in named.values() if name not in known])

        start = _start_token(tokenizer) or (named.get("bos_token") if settings.get("add_bos_token") else None)
        if start:
            named.setdefault("bos_token", start)
        stops = dict.fromkeys([tokenizer.token_to_id(named["eos_token"]), *declared])
        stop_ids = tuple(id for id in stops if id is not None)
        variables, omitted = (saved.template_variables, saved.omitted) if saved else (None, {})
        sight = saved.sight if saved else read_sight(model, tokenizer)
        return cls(tokenizer, named, start or "", stop_ids, settings, variables, omitted, sight)

    def with_tokens(self, tokens: list[str]) -> "Vocabulary":
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens if token not in known])
        return replace(self, tokenizer=tokenizer)

    def save(self, folder: Path, template_variables: dict[str, Any]) -> None:
        kept = ("model_max_length", "model_input_names", "add_bos_token", "padding_side")
        settings = {
            # A model's own class rebuilds parts of the tokenizer, and then gives other ids than its file.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            **{key: self.settings[key] for key in kept if key in self.settings},
            **self.named,
        }
        folder.mkdir(parents=True, exist_ok=True)
        self.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
        saved = _SavedFormat(
            stop_ids=list(self.stop_ids),
            template_variables=template_variables,
            omitted=self.omitted,
            sight=self.sight,
        )
        saved.write(folder / _SAVED_FILE)
        if self.sight:
            self.sight.save_processor(folder)


def sees(folder: Path) -> bool:
    """Whether an adapter or a checkpoint that modelyard saved takes pictures."""
    return "sight" in read_object(folder / _SAVED_FILE)


def read_sight(model: Path, tokenizer: Tokenizer) -> AnySight | None:
    """How a model's own files say that it sees, if they do."""
    if "vision_config" not in (config := read_object(model / "config.json")):
        return None
    alone, outer = (read_object(model / name) for name in PROCESSOR_FILES)
    # Only a special token is escaped where someone types it.
    special = {
        token.content: id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special
    }
    return published_sight(config, outer.get("image_processor") or alone, special)


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one where the file is absent."""
    if not path.is_file():
        return {}
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fix it or fetch it again.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold a JSON object. Fix it or fetch it again.")
    return data


def _read_settings(folder: Path) -> dict[str, Any]:
    return read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")


def read_tokenizer(folder: Path, model: Path | None = None) -> Tokenizer:
    """The tokenizer in `folder`, which neither cuts nor pads. Where that is an adapter's, `model` has its settings."""
    model = model or folder
    settings, config = _read_settings(folder) or _read_settings(model), read_object(model / "config.json")
    try:
        tokenizer = _read_tokenizer(folder, settings, config)
    except InputError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"The tokenizer in {folder} is damaged ({error}). Fetch it again.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _read_tokenizer(folder: Path, settings: dict[str, Any], config: dict[str, Any]) -> Tokenizer:
    if (folder / "tokenizer.json").is_file():
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        family = str(settings.get("tokenizer_class") or config.get("model_type")).lower()
        tokenizer = _byte_level(folder, family, bool(settings.get("add_prefix_space")))
    elif (folder / "vocab.txt").is_file():
        bert = BertWordPieceTokenizer(
            str(folder / "vocab.txt"), lowercase=settings.get("do_lower_case", True)
        )
        tokenizer = Tokenizer.from_str(bert.to_str())
    else:
        raise InputError(
            f"{folder} has no tokenizer.json (nor vocab.json with merges.txt, nor vocab.txt). "
            "Write one with transformers: AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    added = {id: {"content": text} for text, id in read_object(folder / "added_tokens.json").items()}
    added |= {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
    known = tokenizer.get_added_tokens_decoder()
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    tokenizer.add_tokens(
        [
            AddedToken(**{flag: token[flag] for flag in flags if flag in token})
            for id, token in sorted(added.items())
            if id not in known
        ]
    )
    return tokenizer


def _byte_level(folder: Path, family: str, add_prefix_space: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    if family.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    start, end = tokenizer.token_to_id("<s>"), tokenizer.token_to_id("</s>")
    if family.startswith(("roberta", "bart")) and start is not None and end is not None:
        tokenizer.add_special_tokens(["<s>", "</s>"])
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", end), ("<s>", start))
    return tokenizer


def _named_tokens(tokenizer: Tokenizer, settings: dict[str, Any]) -> dict[str, str]:
    given = {
        role: token.get("content") if isinstance(token, dict) else token
        for role, token in settings.items()
        if role.endswith("_token")
    }
    return {
        role: token
        for role, token in given.items()
        if isinstance(token, str) and token and tokenizer.token_to_id(token) is not None
    }


def _declared_stops(
    saved: _SavedFormat | None, folders: tuple[Path, Path], config: dict[str, Any], tokenizer: Tokenizer
) -> list[int]:
    ids: list[object] = [*saved.stop_ids] if saved else []
    for source in (*(read_object(each / "generation_config.json") for each in folders), config):
        value = source.get("eos_token_id")
        ids.extend(value if isinstance(value, list) else [value])
    # A config may keep its class's default id, which in this vocabulary is an ordinary word.
    added = tokenizer.get_added_tokens_decoder()
    return [id for id in ids if isinstance(id, int) and id in added]


def _start_token(tokenizer: Tokenizer) -> str | None:
    encoding = tokenizer.encode("a")
    return encoding.tokens[0] if len(encoding) > 1 and encoding.special_tokens_mask[0] else None
