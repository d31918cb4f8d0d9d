"""A spec's chat format, and the tags and the switch by which models mark their reasoning."""

import hashlib
import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from modelyard.chat.messages import Message, Tool, message_text
from modelyard.core.schema import Section, suggest

THINKING_SWITCH = "enable_thinking"
"""The template variable that turns reasoning on and off, in the templates that have a switch."""

TEMPLATE_NAMES = ("auto", "chatml", "alpaca")
_SHARED_FIELDS = ("bot_name", "user_name", "memory", "prompt")
_LONGEST_TEXT = 200_000
_RESERVED_VARIABLES = (
    *("messages", "tools", "documents", "add_generation_prompt"),
    *("raise_exception", "strftime_now", "namespace", "dict", "range"),
)


# How each family of models separates its reasoning from its answer


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str
    """Both tags include the white space that the family's templates write. Parsing accepts any white space."""

    def are_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def are_closed_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())

    def left_by(self, prompt: str) -> str:
        """The tags that `prompt` already ends with: none, the opening one, or both."""
        if self.are_closed_after(prompt):
            return self.opening + self.closing
        return self.opening if self.are_open_after(prompt) else ""

    def split(self, text: str) -> tuple[str, str]:
        """The reasoning at the start of `text`, if there is any, and the rest."""
        reasoning, closed, rest = text.partition(self.closing.strip())
        opened = reasoning.lstrip().removeprefix(self.opening.strip())
        if not closed or self.opening.strip() in opened:
            return "", text
        return opened.strip(), rest.lstrip()

    def response_fields(self) -> dict[str, Any]:
        """These tags as fields of a transformers response template."""
        opening, closing = (re.escape(tag.strip()) for tag in (self.opening, self.closing))
        fields = {
            "reasoning_content": {"open_pattern": rf"\A\s*{opening}\s*", "close_pattern": rf"\s*{closing}\s*"}
        }
        if self is HARMONY:  # each part of a reply is a message of its own, on a channel
            header = r"(?:<\|start\|>assistant)?<\|channel\|>{}<\|message\|>"
            fields["reasoning_content"]["open_pattern"] = header.format("analysis")
            fields["answer"] = {
                "open_pattern": header.format("(?:final|commentary)"),
                "close_pattern": closing,
            }
        return fields | {"content": {}}

    @property
    def tokens(self) -> list[str]:
        """The control tokens that must be kept in the decoded text for reasoning to be parsed."""
        headers = "<|start|><|constrain|>" if self is HARMONY else ""
        return re.findall(r"<[^<>]+>|\[.+?\]", self.opening + self.closing + headers)


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
HARMONY = ReasoningTags("<|channel|>analysis<|message|>", "<|end|>")
_GEMMA = ReasoningTags("<|channel>thought\n", "\n<channel|>")
_MISTRAL = ReasoningTags("[THINK]", "[/THINK]")
_TAGS_BY_MARKER = {
    "<|channel|>": HARMONY,
    "<channel|>": _GEMMA,
    "[THINK]": _MISTRAL,
    "<think>": THINK,
    "</think>": THINK,
}


def reasoning_tags(template: str) -> ReasoningTags | None:
    """The reasoning tags that appear in a template's source, if any."""
    return next((tags for marker, tags in _TAGS_BY_MARKER.items() if marker in template), None)


# The parts of a prompt that a fine-tune can do without

PromptPart = Literal["system", "tools"]
Digests = dict[PromptPart, str]
"""Identifies a prompt's parts without their text, so that a model can be shared without giving its prompt away."""


def prompt_parts(messages: Sequence[Message], tools: Sequence[Tool] | None) -> dict[PromptPart, str]:
    """The text of the opening system message and of the tools, where a prompt has them."""
    opens_with_system = messages and messages[0]["role"] == "system"
    parts: dict[PromptPart, str] = {
        "system": message_text(messages[0]).strip() if opens_with_system else "",
        "tools": "\n".join(sorted(map(tool_text, tools or ()))),
    }
    return {part: text for part, text in parts.items() if text}


def tool_text(tool: Tool) -> str:
    """A tool's definition, whatever the order of its keys. `strict` is left out, since it is meant for the server."""
    function = {key: value for key, value in tool.get("function", tool).items() if key != "strict"}
    return json.dumps(function, ensure_ascii=False, sort_keys=True)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def name_parts(parts: Sequence[PromptPart]) -> str:
    return " and ".join("the system prompt" if part == "system" else "the tools" for part in parts)


# The spec's chat format


def _check_variables(variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name in variables:
        if not (name.isidentifier() and name.isascii()):
            raise ValueError(f"{name[:80]!r} cannot name a variable. Use letters, digits and underscores.")
        if name in _RESERVED_VARIABLES or name.endswith("_token"):
            raise ValueError(f"'{name[:80]}' is given to every template, and cannot be set. Remove it.")
    if not isinstance(variables.get(THINKING_SWITCH, False), bool):
        raise ValueError(f"{THINKING_SWITCH} must be true or false.")
    if len(json.dumps(variables, allow_nan=False)) > _LONGEST_TEXT:
        raise ValueError(f"is over the limit of {_LONGEST_TEXT:,} characters.")
    return variables


TemplateVariables = Annotated[dict[str, JsonValue], AfterValidator(_check_variables)]


class Formatter(Section):
    """Five plain templates in place of a Jinja one. Write `{{` and `}}` for literal braces."""

    memory_template: str = Field("{memory}\n", max_length=_LONGEST_TEXT)
    """Opens the conversation. Left out where it holds `{memory}` and that is empty."""
    prompt_template: str = Field("{prompt}\n", max_length=_LONGEST_TEXT)
    """Follows the memory. Left out where it holds `{prompt}` and that is empty."""
    bot_template: str = Field("{bot_name}: {message}\n", max_length=_LONGEST_TEXT)
    """One message of the assistant."""
    user_template: str = Field("{user_name}: {message}\n", max_length=_LONGEST_TEXT)
    """One message of the user."""
    response_template: str = Field("{bot_name}:", max_length=_LONGEST_TEXT)
    """The last text before the model's reply."""
    bot_name: str = Field("Assistant", max_length=200)
    """Fills `{bot_name}`, unless a request gives its own."""
    user_name: str = Field("User", max_length=200)
    """Fills `{user_name}`, unless a request gives its own."""
    memory: str = Field("", max_length=_LONGEST_TEXT)
    """Fills `{memory}`, such as a persona, unless a request gives its own. A system prompt is added after it."""
    prompt: str = Field("", max_length=_LONGEST_TEXT)
    """Fills `{prompt}`, such as a scene or an example dialogue."""

    @field_validator(
        "memory_template", "prompt_template", "bot_template", "user_template", "response_template"
    )
    @classmethod
    def _check_placeholders(cls, template: str, info: ValidationInfo) -> str:
        is_message = info.field_name in ("bot_template", "user_template")
        allowed = (*_SHARED_FIELDS, "message") if is_message else _SHARED_FIELDS
        try:
            fields = [part[1:] for part in string.Formatter().parse(template) if part[1] is not None]
        except ValueError:
            raise ValueError("has an unmatched brace. Write {{ or }} for a literal one.") from None
        for name, layout, conversion in fields:
            if name not in allowed or layout or conversion:
                raise ValueError(f"{{{name}}} cannot be filled here. {suggest(str(name), allowed)}")
        if is_message and not any(name == "message" for name, _, _ in fields):
            raise ValueError("must hold {message}, or the model never sees what was said.")
        return template


Resolution = Annotated[int, Field(ge=32, le=8192)]


class ChatFormat(Section):
    template: str = Field("auto", max_length=_LONGEST_TEXT)
    """`auto` (the model's own, or a plain one if it has none), `chatml`, `alpaca`, or Jinja source text."""
    formatter: Formatter | None = None
    """Plain templates to use in place of a chat template."""
    template_variables: TemplateVariables = Field(default_factory=dict)
    """Passed to the template. They override those that were saved with an adapter or a checkpoint."""
    omitted: Digests | None = None
    """What is left out of every prompt that has it. If None, what the adapter or checkpoint was trained without."""
    resolution: Resolution | None = None
    """The size in pixels at which pictures are seen. If None, the one that the adapter or checkpoint was saved with."""

    @field_validator("template")
    @classmethod
    def _check_name(cls, template: str) -> str:
        if template in TEMPLATE_NAMES or "{{" in template or "{%" in template:
            return template
        raise ValueError(
            f"{template[:80]!r} is neither a template's name nor Jinja text. "
            + suggest(template[:80], TEMPLATE_NAMES)
        )

    @model_validator(mode="after")
    def _check_one_choice(self) -> Self:
        if self.formatter and self.template != "auto":
            raise ValueError("'template' and 'formatter' do the same job. Keep one of them.")
        return self
