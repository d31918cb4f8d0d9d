"""The spec's choice of how a conversation is written out for the model."""

import json
import string
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from modelyard.chat.reasoning import THINKING_SWITCH
from modelyard.core.schema import Section, suggest

TEMPLATE_NAMES = ("auto", "chatml", "alpaca")
_SHARED_FIELDS = ("bot_name", "user_name", "memory", "prompt")
_LONGEST_TEXT = 200_000
_GIVEN_TO_TEMPLATES = (
    *("messages", "tools", "documents", "add_generation_prompt"),
    *("raise_exception", "strftime_now", "namespace", "dict", "range"),
)


def _check_variables(variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name in variables:
        if not (name.isidentifier() and name.isascii()):
            raise ValueError(f"{name[:80]!r} cannot name a variable. Use letters, digits and underscores.")
        if name in _GIVEN_TO_TEMPLATES or name.endswith("_token"):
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


class ChatFormat(Section):
    template: str = Field("auto", max_length=_LONGEST_TEXT)
    """`auto` (the model's own, or a plain one if it has none), `chatml`, `alpaca`, or Jinja source text."""
    formatter: Formatter | None = None
    """Plain templates to use in place of a chat template."""
    template_variables: TemplateVariables = Field(default_factory=dict)
    """Passed to the template. They come before those that were saved with an adapter or a checkpoint."""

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
