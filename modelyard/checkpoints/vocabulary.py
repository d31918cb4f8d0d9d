"""Converts a tokenizer to GGUF's vocabulary and back, and reads the configuration of a model that came as GGUF."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from modelyard.checkpoints.files import write_json
from modelyard.core.errors import InputError

_SPACE = "▁"
_LOWEST_SCORE = -1e9
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's built-in pre-tokenizer patterns, under its names for them.
WORD_PATTERNS = {
    "llama-bpe": _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS,
    "qwen2": _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS,
    "qwen35": _CONTRACTIONS + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _BLANKS,
    "gpt-4o": f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _BLANKS,
    "tekken": f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _BLANKS,
}
# Granite 4 and OLMo have Llama 3's pattern, but they apply their merges even to a word that is one token.
WORD_PATTERNS["dbrx"] = WORD_PATTERNS["llama-bpe"]
_RULE_ALIASES = {
    "lfm2": "llama-bpe",
    "llama3": "llama-bpe",
    "deepseek-r1-qwen": "qwen2",
    "starcoder": "smollm",
    "phi-2": "gpt-2",
}
UNKNOWN_RULES = "default"

_CONFIG_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}


@dataclass
class Vocabulary:
    """A tokenizer as GGUF stores it."""

    kind: str
    """llama.cpp's word for it: "gpt2" for byte-level BPE, "llama" for SentencePiece."""
    tokens: list[str]
    types: list[int]
    rules: str = UNKNOWN_RULES
    merges: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    adds_space: bool = False
    start_id: int | None = None
    adds_start: bool = False
    stop_ids: list[int] = field(default_factory=list)
    template: str | None = None

    def resized(self, size: int) -> "Vocabulary":
        """This vocabulary with exactly one token for each embedding, as llama.cpp requires.

        Many models have more embeddings than tokens.
        """
        spare = range(len(self.tokens), size)
        return replace(
            self,
            tokens=self.tokens[:size] + [f"[PAD{index}]" for index in spare],
            types=self.types[:size] + [TokenType.UNUSED] * len(spare),
            scores=self.scores and self.scores[:size] + [_LOWEST_SCORE] * len(spare),
        )

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model(self.kind)
        writer.add_tokenizer_pre(self.rules)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        # SentencePiece goes by its scores, except in Ollama's Gemma 4, which without merges reads letter by letter.
        if self.kind == "gpt2" or writer.arch == "gemma4":
            writer.add_token_merges(self.merges)
        writer.add_token_scores(self.scores)
        writer.add_add_space_prefix(self.adds_space)
        writer.add_add_bos_token(self.adds_start)
        # Without these llama.cpp uses its default ids, which are ordinary tokens in this vocabulary.
        writer.add_bos_token_id(self.stop_ids[0] if self.start_id is None else self.start_id)
        if TokenType.UNKNOWN in self.types:
            writer.add_unk_token_id(self.types.index(TokenType.UNKNOWN))
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, stop_id in zip(adders, self.stop_ids, strict=False):
            add(stop_id)
        if self.template:
            writer.add_chat_template(self.template)


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary | None:
    """A tokenizer in GGUF's terms, or None for a kind whose tokens llama.cpp would not decode."""
    described = json.loads(tokenizer.to_str())
    model, steps = described["model"], list(_steps(described["pre_tokenizer"]))
    size = max(tokenizer.get_vocab().values()) + 1
    tokens = [f"[PAD{index}]" for index in range(size)]
    types: list[int] = [TokenType.UNUSED] * size
    for token, index in tokenizer.get_vocab(with_added_tokens=False).items():
        tokens[index], types[index] = token, TokenType.NORMAL
    for added in described["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", ())]
    if merges and any(step["type"] == "ByteLevel" for step in steps):
        return Vocabulary("gpt2", tokens, types, _rules(steps, model), [" ".join(pair) for pair in merges])
    steps += _steps(described["normalizer"])
    if not model.get("byte_fallback") or _SPACE not in json.dumps(steps, ensure_ascii=False):
        return None
    # llama.cpp joins the pair whose result scores highest, so an earlier merge gets a higher score.
    scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
    if model["type"] == "Unigram":
        scores = dict(model["vocab"])
    for index, token in enumerate(tokens):
        if _BYTE.fullmatch(token):
            types[index] = TokenType.BYTE
        elif token == model.get("unk_token"):
            types[index] = TokenType.UNKNOWN
        elif _SPACE in token and types[index] == TokenType.USER_DEFINED:
            # Gemma's runs of spaces are added tokens, and llama.cpp turns the mark into a space only in normal ones.
            types[index] = TokenType.NORMAL
    return Vocabulary(
        "llama",
        tokens,
        types,
        merges=[" ".join(pair) for pair in merges],
        scores=[scores.get(token, _LOWEST_SCORE) for token in tokens],
        adds_space=any(s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps),
    )


def _tokenizer_of(vocabulary: Vocabulary) -> Tokenizer | None:
    """A tokenizer that splits text as llama.cpp does, or None if its pre-tokenizer is not known here."""
    ids = {token: index for index, token in enumerate(vocabulary.tokens)}
    build = {"gpt2": _byte_level, "llama": _sentencepiece}.get(vocabulary.kind)
    if not build or not (tokenizer := build(vocabulary, ids)):
        return None
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    if vocabulary.adds_start and vocabulary.start_id is not None:
        start = vocabulary.tokens[vocabulary.start_id]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[start, "$A"], special_tokens=[(start, vocabulary.start_id)]
        )
    return tokenizer


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer | None:
    rules = _RULE_ALIASES.get(vocabulary.rules, vocabulary.rules)
    steps: list[Any] = []
    if rules in WORD_PATTERNS:
        steps.append(pre_tokenizers.Split(Regex(WORD_PATTERNS[rules]), "isolated"))
    elif rules == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif rules != "gpt-2":
        return None
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rules not in WORD_PATTERNS))
    merges = [(left, right) for left, _, right in (pair.partition(" ") for pair in vocabulary.merges)]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rules in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer | None:
    if not vocabulary.scores:
        return None
    pieces = [token for token, index in ids.items() if vocabulary.types[index] == TokenType.NORMAL]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -vocabulary.scores[ids[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prepend = [normalizers.Prepend(_SPACE)] if vocabulary.adds_space else []
    strip = [decoders.Strip(" ", 1, 0)] if vocabulary.adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(inner)
    elif step:
        yield step


def _rules(steps: list[dict[str, Any]], model: dict[str, Any]) -> str:
    kinds = [step["type"] for step in steps]
    if kinds == ["Split", "ByteLevel"]:
        pattern = steps[0]["pattern"].get("Regex")
        if pattern == WORD_PATTERNS["dbrx"] and not model.get("ignore_merges"):
            return "dbrx"
        return next((name for name, known in WORD_PATTERNS.items() if known == pattern), UNKNOWN_RULES)
    if kinds == ["Digits", "ByteLevel"]:
        return "smollm"
    return "gpt-2" if kinds == ["ByteLevel"] else UNKNOWN_RULES


# Reading a model that came as GGUF, and writing the tokenizer files that the chat encoder needs for it.


def read_config(files: list[Path]) -> dict[str, Any]:
    """The model's sizes, under the keys that config.json uses, and its number of `parameters`."""
    readers = [_open(path) for path in files]
    architecture = _value(readers[0], "general.architecture")
    if not architecture or _value(readers[0], "general.type", "model") != "model":
        raise InputError(f"{files[0]} holds no whole model. Use the GGUF file of a model.")
    sizes = {name: _value(readers[0], f"{architecture}.{key}") for name, key in _CONFIG_KEYS.items()}
    return {
        "model_type": architecture,
        "parameters": sum(int(tensor.n_elements) for reader in readers for tensor in reader.tensors),
        **{name: size for name, size in sizes.items() if isinstance(size, int)},
    }


def write_tokenizer_files(path: Path, folder: Path) -> None:
    reader = _open(path)
    vocabulary = _vocabulary(reader)
    if not vocabulary.stop_ids or not (tokenizer := _tokenizer_of(vocabulary)):
        raise InputError(
            f"The tokenizer in {path} ({vocabulary.kind}, {vocabulary.rules}) cannot be rebuilt from it. "
            "Put the original model's tokenizer.json and tokenizer_config.json beside it."
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None if vocabulary.start_id is None else vocabulary.tokens[vocabulary.start_id],
        "eos_token": vocabulary.tokens[vocabulary.stop_ids[0]],
        "chat_template": vocabulary.template,
    }
    write_json({key: value for key, value in settings.items() if value}, folder / "tokenizer_config.json")
    write_json({"eos_token_id": vocabulary.stop_ids}, folder / "generation_config.json")


def _vocabulary(reader: gguf.GGUFReader) -> Vocabulary:
    def value(key: str, default: Any = None) -> Any:
        return _value(reader, f"tokenizer.ggml.{key}", default)

    kind, rules, tokens = value("model"), value("pre", UNKNOWN_RULES), value("tokens", [])
    stops = (value(f"{name}_token_id") for name in ("eos", "eot", "eom"))
    return Vocabulary(
        kind=kind,
        tokens=tokens,
        types=value("token_type", [gguf.TokenType.NORMAL] * len(tokens)),
        rules=rules,
        merges=value("merges", []),
        scores=value("scores", []),
        adds_space=value("add_space_prefix", kind == "llama"),
        start_id=value("bos_token_id"),
        adds_start=value("add_bos_token", kind == "llama" or rules in ("llama-bpe", "llama3", "tekken")),
        stop_ids=list(dict.fromkeys(stop for stop in stops if stop is not None)),
        template=_value(reader, "tokenizer.chat_template"),
    )


def _open(path: Path) -> gguf.GGUFReader:
    status = path.stat()
    return _parse(path, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=1)
def _parse(path: Path, *version: int) -> gguf.GGUFReader:
    """The parsed file. It is cached, because a large vocabulary takes seconds to parse."""
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError) as error:
        raise InputError(f"{path} is damaged or incomplete ({error}). Download it again.") from None


def _value(reader: gguf.GGUFReader, key: str, default: Any = None) -> Any:
    return reader.fields[key].contents() if key in reader.fields else default
