"""What a reward model reads: a conversation and its candidate replies, cut to the model's context."""

from collections.abc import Sequence
from typing import Any

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message, message_text
from modelyard.core.errors import InputError

_MOST_TOKEN_CHARACTERS = 16


def chat_inputs(
    encoder: ChatEncoder, messages: Sequence[Message], replies: list[str], context: int, max_prompt: int
) -> tuple[list[int], list[list[int]]]:
    """The ids that all replies share, and each reply's own through its end of turn."""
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


def pair_inputs(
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
