"""Scores the candidate replies to a chat with a reward model, which is a sequence classifier. Higher is better."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message, message_text
from modelyard.chat.templates import TEMPLATE_FILE
from modelyard.checkpoints.config import ModelInfo
from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.errors import InputError
from modelyard.core.schema import Trust
from modelyard.serving.engines.transformers import can_share_prefix

_MOST_TOKEN_CHARACTERS = 16

_GOOD = (
    "pos(itive)?|good|chosen|preferred|helpful|useful|relevant|harmless|safe|ok|correct|clean|acceptable"
    "|appropriate"
)
_BAD = (
    "neg(ative)?|bad|rejected|wrong|nsfw|spam|toxic(ity)?|hate(ful|speech)?|offensive|harmful|abusive|obscene"
    "|threat|insult|attack|explicit"
)
_GOOD_OR_BAD_WORD = re.compile(
    rf"(?<![a-z])(?P<negated>(non?|not)[-_ ]?|un|in)?((?P<good>{_GOOD})|{_BAD})(?![a-z])", re.IGNORECASE
)
_log = logging.getLogger(__name__)


# The reward model's input: a conversation and its candidate replies, truncated to the model's context


def _chat_inputs(
    encoder: ChatEncoder, messages: Sequence[Message], replies: list[str], context: int, max_prompt: int
) -> tuple[list[int], list[list[int]]]:
    """The ids of the prompt, which all replies share, and those of each reply, including its end of turn."""
    last_user = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    question = messages[last_user:]
    asked = encoder.prompt(question)
    written = [
        encoder.reply(question, [{"role": "assistant", "content": reply}]).ids[len(asked) :]
        for reply in replies
    ]
    longest = context - min(len(asked), context // 4)
    written = [ids if len(ids) <= longest else ids[: longest - 1] + ids[-1:] for ids in written]
    budget = min(max_prompt, context - max(map(len, written)))
    try:
        return encoder.prompt(messages, max_tokens=budget), written
    except InputError:
        return asked[-budget:], written


def _pair_inputs(
    tokenizer: Any, messages: Sequence[Message], replies: list[str], context: int, max_prompt: int
) -> Any:
    """A padded batch of sentence pairs, as cross-encoders are trained."""
    chat = "\n\n".join(map(message_text, messages))
    budget = context - tokenizer.num_special_tokens_to_add(pair=True)

    def spans(text: str) -> list[tuple[int, int]]:
        found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(found["offset_mapping"])

    longest = max(len(spans(reply)) for reply in replies)
    kept = min(max_prompt, max(budget - longest, budget // 4))
    chat = chat[-kept * _MOST_TOKEN_CHARACTERS :]
    if len(tokens := spans(chat)) > kept:
        chat = chat[tokens[-kept][0] :]
    pairs = [chat] * len(replies), replies
    return tokenizer(*pairs, truncation=True, max_length=context, padding=True, return_tensors="pt")


# Scoring


class RewardScorer:
    """A reward model. A causal one reads the chat in its own template, and an encoder a sentence pair."""

    def __init__(self, model: Any, reader: Any, context_length: int) -> None:
        self._model = model
        self._reader = reader
        self._context_length = context_length
        self._preferred = preferred_label(model.config.id2label)
        self._shares_prefix = can_share_prefix(model)

    @classmethod
    def load(cls, folder: Path, trust: Trust) -> "RewardScorer":
        info = inspect_model(folder, trust)
        model = _load_model(folder, info)
        if hasattr(model, "score") or (folder / TEMPLATE_FILE).exists():
            return cls(model, ChatEncoder.load(folder), info.context_length)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=info.remote_code, local_files_only=True, split_special_tokens=True
        )
        # RoBERTa and related models reserve two positions.
        reserved = 2 if hasattr(getattr(model.base_model, "embeddings", None), "padding_idx") else 0
        return cls(model, tokenizer, min(info.context_length - reserved, tokenizer.model_max_length))

    def score(
        self, messages: Sequence[Message], replies: list[str], max_prompt_tokens: int | None = None
    ) -> list[float]:
        """Each reply's score: log-odds, if there are several labels. A long chat loses its oldest part."""
        distinct = list(dict.fromkeys(replies))
        if not distinct:
            return []
        limits = (self._context_length, max_prompt_tokens or self._context_length)
        with torch.inference_mode():
            if isinstance(self._reader, ChatEncoder):
                logits = self._chat_logits(*_chat_inputs(self._reader, messages, distinct, *limits))
            else:
                inputs = _pair_inputs(self._reader, messages, distinct, *limits)
                logits = self._model(**inputs.to(self._model.device)).logits
        scores = dict(zip(distinct, self._scores(logits.float()).tolist(), strict=True))
        return [scores[reply] for reply in replies]

    def _chat_logits(self, prompt: list[int], replies: list[list[int]]) -> torch.Tensor:
        model, device = self._model, self._model.device
        if not hasattr(model, "score"):  # Only the model's own forward pass knows which token it pools.
            return torch.cat(
                [model(torch.tensor([prompt + reply], device=device)).logits for reply in replies]
            )
        # transformers pools at the last token that is not padding, even where padding is the end token.
        padding = getattr(model.config.get_text_config(), "pad_token_id", None)
        replies = [prompt[-1:] + (reply[:-1] if reply[-1] == padding else reply) for reply in replies]
        prompt, cache = prompt[:-1], None
        if prompt and len(replies) > 1 and self._shares_prefix:
            cache = model.base_model(torch.tensor([prompt], device=device), use_cache=True).get("cache")
        if cache is None:
            rows, cache_arguments = [prompt + reply for reply in replies], {"use_cache": False}
        else:
            cache.reorder_cache(torch.zeros(len(replies), dtype=torch.long))
            rows, cache_arguments = replies, {"cache": cache, "use_cache": True}
        # Padding on the right needs no mask, since no token sees what follows it.
        width = max(map(len, rows))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device)
        hidden = model.base_model(ids, **cache_arguments).last_hidden_state
        logits: torch.Tensor = model.score(hidden[list(range(len(rows))), [len(row) - 1 for row in rows]])
        return logits

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        if self._preferred is None:
            scores = -logits.logsumexp(-1)
        elif logits.shape[1] == 1:
            scores = logits[:, 0]
        else:
            others = [label for label in range(logits.shape[1]) if label != self._preferred]
            scores = logits[:, self._preferred] - logits[:, others].logsumexp(-1)
        return scores.nan_to_num(nan=torch.finfo(scores.dtype).min)


def preferred_label(names: Mapping[int, str]) -> int | None:
    """The label to rank by: one whose name means good, or else the last whose name does not mean bad.

    None if every name means bad.
    """
    verdicts = {label: _is_good(name) for label, name in names.items()}
    if good := [label for label, verdict in verdicts.items() if verdict]:
        return max(good)
    guess = max((label for label, verdict in verdicts.items() if verdict is None), default=None)
    if guess is not None and len(names) > 1:
        _log.warning(
            f"No label of the reward model is known to be good, so replies are ranked by {names[guess]!r}. "
            "If another is better, rename that one 'good' under id2label in the model's config.json."
        )
    return guess


def _is_good(name: str) -> bool | None:
    word = _GOOD_OR_BAD_WORD.search(name)
    return bool(word["good"]) != bool(word["negated"]) if word else None


def _load_model(folder: Path, info: ModelInfo) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gpu = torch.cuda.is_available()
    try:
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype="auto" if gpu else torch.float32,
            trust_remote_code=info.remote_code,
            use_safetensors=info.weight_format == "safetensors",
            local_files_only=True,
            output_loading_info=True,
        )
    except (ValueError, ImportError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers cannot load {folder} as a reward model: {reason}") from error
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The model in {folder} lacks {missing[0]}, so its scores would be random. "
            "Use a sequence-classification model as `reward_model`."
        )
    return model.to("cuda" if gpu else "cpu").eval()
