"""Turns messages into token ids. Training, checks and serving all come here, so they cannot disagree."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from modelyard.chat.config import THINKING_SWITCH, ChatFormat, digest, prompt_parts
from modelyard.chat.dialect import REASONING_KEYS, Dialect, Turn, find_ending, reply_text
from modelyard.chat.messages import Message, Tool, message_text
from modelyard.chat.pictures import (
    PICTURES_FOLDER,
    PictureError,
    picture_size,
    picture_urls,
    read_data_url,
    referenced_hash,
)
from modelyard.chat.sandbox import ChatTemplate
from modelyard.chat.sight import SEEING_MODELS, CannotSeeError, Sight
from modelyard.chat.templates import TEMPLATE_FILE, resolve_template, with_defaults
from modelyard.chat.vocabulary import MARK, ControlTokenizer, Pieces, Shield, Vocabulary, read_sight, sees
from modelyard.core.errors import InputError

_USUAL_TOKEN_CHARACTERS = 6
_MOST_TOKEN_CHARACTERS = 128
_QUESTION: list[Message] = [{"role": "user", "content": "Hello"}]
# gpt-oss and Gemma 4 end a turn with these tokens when they call a tool.
_CALL_ENDS = ("<|call|>", "<|tool_response>")


class PromptTooLongError(InputError):
    """The prompt does not fit, even without its older messages."""


@dataclass(frozen=True)
class Example:
    ids: list[int]
    trained: list[bool]
    """For each id, whether it counts in the loss."""
    pictures: list[str] = field(default_factory=list)
    """The URL of each picture whose tokens are among the ids, in order."""


class ChatEncoder:
    """One model's tokenizer with one chat format. Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary, template: ChatTemplate, notes: Sequence[str] = ()) -> None:
        self.tokenizer = vocabulary.tokenizer
        self._vocabulary = vocabulary
        self._template = template
        self._given_notes = notes
        self._notes = dict.fromkeys(notes)
        self.sight: Sight | None = vocabulary.sight
        """How the model sees, or None if it reads only text."""
        self._dataset: Path | None = None
        self._stored_sizes: dict[str, tuple[int, int]] = {}
        self._dialect = Dialect(template, self._note, self.sight)
        self._tokens = ControlTokenizer(self.tokenizer, template.source, vocabulary.named.get("unk_token"))

        ending = find_ending(template, self._tokens, vocabulary.stop_ids)
        self._end_id = vocabulary.stop_ids[0] if ending.token_id is None else ending.token_id
        call_ends = [
            id
            for id, token in self._tokens.controls.items()
            if token in _CALL_ENDS and token in template.source
        ]
        self.stop_ids: list[int] = list(dict.fromkeys([self._end_id, *vocabulary.stop_ids, *call_ends]))
        self.special_tokens = {
            id: token for id, token in self._tokens.controls.items() if token in self._tokens.special
        }
        self.reasoning_tags = self._dialect.reasoning_tags
        self.stop_texts: list[str] = ending.stop_texts
        self.pad_id: int = self.tokenizer.token_to_id(vocabulary.named["pad_token"]) or 0
        self._stops = [str(self.tokenizer.id_to_token(id)) for id in self.stop_ids]
        self._end = self._stops[0]
        if ending.token_id is None:
            self._note(
                f"{template.origin} ends a reply with none of the model's control tokens, so training adds "
                f"{self._end} to each, and takes each turn of a chat as a row of its own."
            )

        self._shield = Shield(self._tokens.controls.values())
        # The assistant's turns may contain any control token that a served reply can, such as Qwen's <think>.
        self._reply_shield = Shield({*self._tokens.special, *self._stops})

    @classmethod
    def load(
        cls, folder: Path | str, chat_format: ChatFormat | None = None, adapter: Path | None = None
    ) -> "ChatEncoder":
        """Reads a Hugging Face model folder. `auto` picks the format that `save` wrote there, if any.

        An adapter's tokenizer and template take precedence over the model's, since it may have added tokens.
        A model of a family that sees takes pictures until it is fine-tuned. After that it takes them if it was saved
        as one that does, or if the format gives a resolution.
        """
        model = Path(folder)
        folders = [adapter, model] if adapter and (adapter / "tokenizer.json").exists() else [model]
        vocabulary = Vocabulary.load(folders[0], model)
        if chat_format and chat_format.omitted is not None:
            vocabulary = replace(vocabulary, omitted=chat_format.omitted)
        if chat_format and chat_format.resolution:
            if not (sight := vocabulary.sight or read_sight(model, vocabulary.tokenizer)):
                raise CannotSeeError(
                    "The spec gives a `resolution`, but base_model cannot see pictures. Leave it out, or choose "
                    f"{SEEING_MODELS}."
                )
            vocabulary = replace(vocabulary, sight=sight.at(chat_format.resolution))
        elif adapter and not sees(adapter):
            vocabulary = replace(vocabulary, sight=None)
        return cls(vocabulary, *resolve_template(folders, chat_format or ChatFormat(), vocabulary))

    def save(self, folder: Path | str) -> None:
        self._vocabulary.save(Path(folder), self._template.variables)
        (Path(folder) / TEMPLATE_FILE).write_text(self.template, encoding="utf-8")

    def with_tokens(self, tokens: list[str]) -> "ChatEncoder":
        """A copy with added tokens. Those that the template writes are control tokens, and the rest are ordinary."""
        return self._with(self._vocabulary.with_tokens(tokens))

    def without_sight(self) -> "ChatEncoder":
        """A copy that refuses pictures, and that is saved as a model which reads only text."""
        return self._with(replace(self._vocabulary, sight=None)) if self.sight else self

    def reading(self, dataset: Path) -> "ChatEncoder":
        """A copy that finds the files of `picture:` URLs in this prepared dataset."""
        encoder = copy(self)
        encoder._dataset, encoder._stored_sizes = dataset, {}
        return encoder

    def _with(self, vocabulary: Vocabulary) -> "ChatEncoder":
        encoder = ChatEncoder(vocabulary, self._template, self._given_notes)
        encoder._dataset = self._dataset
        return encoder

    def picture(self, url: str) -> bytes:
        """The file of a picture in a message."""
        if not (self._dataset and (name := referenced_hash(url))):
            return read_data_url(url)
        try:
            return (self._dataset / PICTURES_FOLDER / name).read_bytes()
        except FileNotFoundError:
            raise PictureError(f"The prepared dataset lacks {url}. Submit the spec again.") from None

    def picture_size(self, url: str) -> tuple[int, int]:
        if not referenced_hash(url):
            return picture_size(self.picture(url))
        if url not in self._stored_sizes:
            self._stored_sizes[url] = picture_size(self.picture(url))
        return self._stored_sizes[url]

    @property
    def template(self) -> str:
        """The resolved format as Jinja source, with the template variables as its defaults."""
        return with_defaults(self._template)

    @property
    def notes(self) -> list[str]:
        """Warnings for the user. Some depend on the data, so read them after encoding it."""
        return list(self._notes)

    @cached_property
    def vocabulary_size(self) -> int:
        """One more than the highest id."""
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def prompt(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None = None,
        max_tokens: int | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that an engine is sent. To fit, a chat loses its oldest exchanges, never its system prompt."""
        if max_tokens is None:
            return self.ids_of(self._expanded(self.prompt_text(messages, tools, variables), messages))
        return self.fit_prompt(messages, tools, max_tokens, variables)[0]

    def fit_prompt(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None,
        max_tokens: int,
        variables: Mapping[str, Any] | None,
    ) -> tuple[list[int], int]:
        """The ids of `prompt`, and how many messages were dropped to fit."""
        system = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
        # Only a user's message can open a chat: templates demand it, and a tool's result needs its call.
        starts = [at for at in range(len(messages) - 1, system, -1) if messages[at]["role"] == "user"]
        starts.append(system)
        seen: Pieces = {}

        @cache
        def fitting(choice: int) -> list[int] | None:
            kept = [*messages[:system], *messages[starts[choice] :]]
            if len(picture_urls(kept)) > max_tokens:
                return None
            text = self._expanded(self.prompt_text(kept, tools, variables), kept)
            if len(text) > max_tokens * _MOST_TOKEN_CHARACTERS:
                return None
            ids = self._encode(text, seen)
            return ids if len(ids) <= max_tokens else None

        characters = sum(len(message_text(message)) for message in messages)
        if characters <= max_tokens * _USUAL_TOKEN_CHARACTERS and (ids := fitting(len(starts) - 1)):
            return ids, 0
        # Search from the newest end, so that the cost follows what is kept and not what was sent.
        bound = 1
        while bound < len(starts) and fitting(bound):
            bound *= 2
        choices = range(min(bound, len(starts)))
        too_long = bisect_left(choices, True, lo=bound // 2, key=lambda choice: fitting(choice) is None)
        if too_long and (ids := fitting(too_long - 1)):
            return ids, starts[too_long - 1] - system
        fewer = " send fewer pictures," if picture_urls(messages[starts[0] :]) else ""
        raise PromptTooLongError(
            f"The last message{' and the system prompt' if system else ''} will not fit in {max_tokens} "
            f"tokens. Shorten the text,{fewer} or raise max_input_tokens."
        )

    def prompt_text(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The rendered prompt. Control tokens that were typed in a message are still escaped with `MARK`, and each
        picture is still one placeholder.
        """
        turns, tools = self._prepare(messages, tools)
        given = self._shield(dict(variables or {}))
        return self._warn_if_marked(self._template.render(turns, tools, open_reply=True, variables=given))

    def ids_of(self, text: str) -> list[int]:
        """The ids of rendered text, such as `prompt_text` for an engine that expands the placeholders itself."""
        return self._tokens.encode(text)

    def reply(
        self, messages: Sequence[Message], reply: Sequence[Message], tools: list[Tool] | None = None
    ) -> Example:
        """`prompt(messages)`, then the reply through its end of turn. Only the reply is trained."""
        turns = list(self._turns([*messages, *reply], tools, first=len(messages)))
        if not turns:
            raise InputError("A reply must hold a message from the assistant.")
        ids = turns[-1][0] + turns[-1][1]
        trained = [False] * len(turns[-1][0]) + [True] * len(turns[-1][1])
        for (prompt, written, _), (following, *_) in pairwise(turns):
            if ids[: len(prompt)] != prompt:
                raise InputError(
                    f"{self._template.origin} rewrites earlier turns, so a reply of several turns cannot be "
                    "one row. Keep one turn in each reply, or set 'template' to chatml."
                )
            limit = min(len(following), len(prompt) + len(written))
            end = next((at + 1 for at in range(len(prompt), limit) if ids[at] in self.stop_ids), limit)
            trained[len(prompt) : end] = [True] * (end - len(prompt))
        return Example(ids, trained, turns[-1][2])

    def reply_text(self, reply: Message, tools: list[Tool] | None, variables: Mapping[str, Any]) -> str:
        """The text that the model writes for a reply, whatever the prompt."""
        turns, offered = self._prepare([*_QUESTION, reply], tools)
        before = self.prompt_text(_QUESTION, tools, variables)
        return reply_text(
            self._template_with(variables), before, turns, offered, self._stops, self.reasoning_tags
        )

    def reply_ids(self, text: str, variables: Mapping[str, Any]) -> list[int]:
        """The ids of `reply_text`, or of its beginning, as they follow a prompt."""
        before = self.prompt_text(_QUESTION, None, variables)
        return self._encode_reply(before, self._encode(before, {}), text, {})

    def may_reason(self, variables: Mapping[str, Any]) -> bool:
        """Whether a reply may open with reasoning, given a request's variables."""
        if not self.reasoning_tags or self._template_with(variables).variables.get(THINKING_SWITCH) is False:
            return False
        return not self.reasoning_tags.are_closed_after(self.prompt_text(_QUESTION, None, variables))

    def reads(self, variable: str) -> bool:
        return variable in self._template.names_read

    def stop_texts_given(self, variables: Mapping[str, Any]) -> list[str]:
        """`stop_texts` under a request's variables, which can change them, for example by renaming the user."""
        if not (variables and self.stop_texts):
            return self.stop_texts
        ending = find_ending(self._template_with(variables), self._tokens, self._vocabulary.stop_ids)
        return [text.replace(MARK, "") for text in ending.stop_texts]

    def examples(self, messages: Sequence[Message], tools: list[Tool] | None = None) -> list[Example]:
        """Training examples, in which each assistant turn follows exactly the ids that `prompt` gives for it.

        Turns share an example for as long as each prompt extends the turn before. A greeting that opens the chat
        answers nothing, and is only context. So is a turn whose `weight` is 0.
        """
        examples: list[Example] = []
        for prompt, written, pictures in self._turns(messages, tools, first=1):
            carries_on = examples and prompt[: len(examples[-1].ids)] == examples[-1].ids
            trained = examples.pop().trained if carries_on else []
            trained += [False] * (len(prompt) - len(trained)) + [True] * len(written)
            examples.append(Example(prompt + written, trained, pictures))
        return examples

    def text(self, text: str, *, end: bool = False) -> list[int]:
        """The ids of plain text, after the start token if the model uses one."""
        ids = self._tokens.encode(self._warn_if_marked(self._reply_shield(text)))
        start = self._tokens.encode(self._vocabulary.start)
        return start + ids + ([self._vocabulary.stop_ids[0]] if end else [])

    def decode(self, ids: Sequence[int], shown: Collection[int] = ()) -> str:
        """The text, without special tokens other than `shown`."""
        kept = [id for id in ids if id in shown or id not in self.special_tokens]
        return str(self.tokenizer.decode(kept, skip_special_tokens=False))

    def _turns(
        self, messages: Sequence[Message], tools: list[Tool] | None, first: int
    ) -> Iterator[tuple[list[int], list[int], list[str]]]:
        """Yields the prompt's ids, the reply's ids and the pictures for each assistant message from `first` on."""
        seen: Pieces = {}
        for at in range(first, len(messages)):
            if messages[at]["role"] != "assistant" or messages[at].get("weight") == 0:
                continue
            before = self.prompt_text(messages[:at], tools)
            turns, offered = self._prepare(messages[: at + 1], tools)
            if messages[at - 1]["role"] == "assistant":  # the two may have been joined
                turns[-1] = self._prepare(messages[at : at + 1], None)[0][-1]
            if "reasoning_content" in turns[-1] and not self._may_reason_after(before):
                self._note(
                    "Thinking is off, so the data's reasoning is not trained. To train it, turn on the "
                    f"template's switch, as in `template_variables: {{{THINKING_SWITCH}: true}}`."
                )
                turns[-1] = {key: value for key, value in turns[-1].items() if key not in REASONING_KEYS}
            text = reply_text(self._template, before, turns, offered, self._stops, self.reasoning_tags)
            before = self._expanded(before, messages[:at])
            prompt = self._encode(before, seen)
            ended = text.endswith(tuple(self._stops))
            written = self._encode_reply(before, prompt, text if ended else text.rstrip(), seen)
            if not (written and written[-1] in self.stop_ids):
                written = [*written, self._end_id]
            yield prompt, written, picture_urls(messages[:at])

    def _expanded(self, text: str, messages: Sequence[Message]) -> str:
        """The rendered text of `messages`, with all of each picture's tokens in place of its placeholder."""
        if not (self.sight and (urls := picture_urls(messages))):
            return text
        first, *rest = text.split(self.sight.placeholder)
        if len(rest) != len(urls):
            raise InputError(
                f"{self._template.origin} writes {len(rest)} of this conversation's {len(urls)} pictures. "
                "Put pictures in the user's messages."
            )
        pictures = (self.sight.text_for(*self.picture_size(url)) for url in urls)
        return first + "".join(picture + after for picture, after in zip(pictures, rest, strict=True))

    def _template_with(self, variables: Mapping[str, Any]) -> ChatTemplate:
        template = copy(self._template)
        template.variables = template.variables | self._shield(dict(variables))
        return template

    def _may_reason_after(self, prompt: str) -> bool:
        closed = self.reasoning_tags and self.reasoning_tags.are_closed_after(prompt)
        return not closed and self._template.variables.get(THINKING_SWITCH) is not False

    def _encode_reply(self, before: str, prompt: list[int], text: str, seen: Pieces) -> list[int]:
        """The ids of the reply `text`, as it follows the prompt whose text is `before` and whose ids are `prompt`."""
        whole = self._encode(before + text, seen)
        if whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        # The reply's first characters merged into the prompt's last token, which a served model cannot do.
        return self._tokens.encode_continuation(text)

    def _prepare(
        self, messages: Sequence[Message], tools: list[Tool] | None
    ) -> tuple[list[Turn], list[Tool] | None]:
        if not messages:
            raise InputError("The conversation is empty. It needs at least one message.")
        if not self.sight and picture_urls(messages):
            raise CannotSeeError("This model reads only text, and cannot see pictures.")
        if picture_urls(message for message in messages if message["role"] == "assistant"):
            raise InputError("An assistant's message cannot hold a picture. Move it to a user's message.")
        turns, tools = self._dialect.adapt(*self._without_omitted(messages, tools))
        shielded = [(self._reply_shield if t["role"] == "assistant" else self._shield)(t) for t in turns]
        return list(map(self._dialect.with_pictures, shielded)), self._shield(tools)

    def _without_omitted(
        self, messages: Sequence[Message], tools: list[Tool] | None
    ) -> tuple[Sequence[Message], list[Tool] | None]:
        """Leaves out the very system prompt and tools that the model was trained without. Any others stay."""
        if not (omitted := self._vocabulary.omitted):
            return messages, tools
        parts = prompt_parts(messages, tools)
        known = {part for part, text in parts.items() if digest(text) == omitted.get(part)}
        # Without a message from the user, the system prompt is all that there is to answer.
        has_user = any(message["role"] == "user" for message in messages)
        if "system" in known and has_user and not picture_urls(messages[:1]):
            messages = messages[1:]
        return messages, None if "tools" in known else tools

    def _encode(self, text: str, seen: Pieces) -> list[int]:
        return self._tokens.encode_in_pieces(text, self._end, seen)

    def _warn_if_marked(self, text: str) -> str:
        if MARK in text:
            self._note(f"Some text holds a control token, such as {self._end}. It is taken as plain text.")
        return text

    def _note(self, note: str) -> None:
        self._notes[note] = None


# Truncating examples, so that they still have tokens to learn from


def fit_together(examples: Sequence[Example], max_length: int) -> list[Example]:
    """Truncates examples that share a prompt, such as a chosen and a rejected reply. All keep the same prompt.

    A reply loses its end, and then gets no end token, which would teach the model to stop mid-sentence. The prompt is
    cut only if it leaves its reply less than a quarter of the length. It loses its middle, because its start has the
    start token and the system prompt, and its end has the question.
    """
    if max_length < 2:
        raise ValueError(f"max_length must leave room for a token and its label, got {max_length}")
    longest = max(len(example.ids) for example in examples)
    if longest <= max_length:
        return list(examples)
    prompt = min(example.trained.index(True) if any(example.trained) else 0 for example in examples)
    reserved = min(longest - prompt, max(1, max_length // 4))
    kept = min(prompt, max_length - reserved)
    head = (kept + 2) // 4
    resume = head + prompt - kept

    fitted = []
    for example in examples:
        ids = (example.ids[:head] + example.ids[resume:])[:max_length]
        trained = (example.trained[:head] + example.trained[resume:])[:max_length]
        # Tokens after the last trained one would cost compute and teach nothing.
        end = len(trained) - (trained[::-1].index(True) if any(trained) else 0)
        fitted.append(Example(ids[:end], trained[:end], example.pictures))
    return fitted
