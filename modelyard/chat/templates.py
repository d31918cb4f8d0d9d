"""Resolves every kind of chat format to Jinja source, which transformers and other tools can read too."""

import json
import re
import string
from collections.abc import Iterable
from pathlib import Path

from modelyard.chat.config import TEMPLATE_NAMES, THINKING_SWITCH, ChatFormat, Formatter
from modelyard.chat.sandbox import ChatTemplate, TemplateLimitError
from modelyard.chat.vocabulary import Vocabulary, read_object
from modelyard.core.errors import InputError

TEMPLATE_FILE = "chat_template.jinja"

_HELLO = [{"role": "user", "content": "Hello"}]
_SAVED_DEFAULTS = re.compile(r"\A\{# defaults #\}.*\{# end of defaults #\}\n")
_READS_PARTS = re.compile(r"""['"]image['"]""")
_BUILT_IN = {
    "chatml": r"""
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    "alpaca": r"""
{%- if messages[0].role != 'system' %}
    {{- 'Below is an instruction that describes a task. ' }}
    {{- 'Write a response that appropriately completes the request.\n\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'system' %}{{ message.content + '\n\n' }}
    {%- elif message.role == 'assistant' %}{{ '### Response:\n' + message.content + eos_token + '\n\n' }}
    {%- else %}{{ '### Instruction:\n' + message.content + '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Response:\n' }}{% endif %}""",
    # This is for a model with no template. It uses only words that the model knows, and its existing end token.
    "plain": r"""
{%- for message in messages %}
    {{- message.role | capitalize + ': ' + message.content }}
    {{- (eos_token if message.role == 'assistant' else '') + '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}""",
}


def resolve_template(
    folders: Iterable[Path], chat_format: ChatFormat, vocabulary: Vocabulary
) -> tuple[ChatTemplate, list[str]]:
    """The template, and what the user should know about the choice. `auto` tries `folders` in order."""
    notes, is_own = [], False
    if chat_format.formatter:
        source, origin = _from_formatter(chat_format.formatter), "The formatter"
    elif chat_format.template in ("chatml", "alpaca"):
        source, origin = _BUILT_IN[chat_format.template].lstrip(), f"The {chat_format.template} template"
    elif chat_format.template != "auto":
        source, origin = chat_format.template, "The spec's template"
    elif own := next(filter(None, map(_own_source, folders)), None):
        source, origin, is_own = _SAVED_DEFAULTS.sub("", own), "The model's chat template", True
    else:
        source, origin = _BUILT_IN["plain"].lstrip(), "The plain template"
        notes.append("The model has no chat template, so a plain one is used: 'User: ...', 'Assistant: ...'.")
    template = ChatTemplate(source, vocabulary.named, origin)

    # A folder that we saved keeps the variables that it was trained with, even if those were none.
    variables = vocabulary.template_variables
    if variables is None:
        variables = {THINKING_SWITCH: False} if THINKING_SWITCH in template.names_read else {}
    template.variables = variables | chat_format.template_variables
    for name in sorted(chat_format.template_variables.keys() - template.names_read - {THINKING_SWITCH}):
        notes.append(f"{origin} never reads '{name}', so that entry of template_variables has no effect.")

    # A model's own template is left alone, because the model was trained with whatever start token that writes, even
    # if none. Any other template gets the start token if it lacks it.
    if not is_own and not template.render(_HELLO, open_reply=True).lstrip().startswith(vocabulary.start):
        # The Jinja comment makes the source's first line get trimmed as it would be without the start token.
        start = f"{{{{ {_literal(vocabulary.start)} }}}}{{# start token #}}\n"
        template = ChatTemplate(start + source, vocabulary.named, origin, template.variables)
    template.needs_parts = is_own and bool(_READS_PARTS.search(source)) and not _writes_text(template)
    return template, notes


def _writes_text(template: ChatTemplate) -> bool:
    try:
        return "Hello" in template.render(_HELLO, open_reply=True)
    except TemplateLimitError:
        raise
    except InputError:
        return False


def check_template(chat_format: ChatFormat) -> None:
    """Refuses a spec's own template if it does not compile or passes a limit. This needs no model."""
    if chat_format.template not in TEMPLATE_NAMES:
        tokens = {"bos_token": "<s>", "eos_token": "</s>"}
        template = ChatTemplate(chat_format.template, tokens, "The spec's template")
        try:
            template.render(_HELLO, open_reply=True, variables=chat_format.template_variables)
        except InputError as error:
            # Any other error may only be due to the model's real tokens being missing here.
            if isinstance(error, TemplateLimitError):
                raise


def with_defaults(template: ChatTemplate) -> str:
    """The source with its variables as defaults, so that other tools build the prompts that we do."""
    defaults = "".join(
        f"{{% if {name} is undefined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}"
        for name, value in template.variables.items()
        if name in template.names_read
    )
    return (
        f"{{# defaults #}}{defaults}{{# end of defaults #}}\n{template.source}"
        if defaults
        else template.source
    )


def _own_source(folder: Path) -> str | None:
    settings = (read_object(folder / name) for name in ("tokenizer_config.json", "chat_template.json"))
    given = next(filter(None, (each.get("chat_template") for each in settings)), None)
    files = {"default": TEMPLATE_FILE, "tool_use": "additional_chat_templates/tool_use.jinja"}
    try:
        if isinstance(given, list):
            sources = {entry["name"]: entry["template"] for entry in given}
        else:
            sources = given if isinstance(given, dict) else {"default": given}
        for name, file in files.items():
            if (folder / file).is_file():
                sources = sources | {name: (folder / file).read_text(encoding="utf-8-sig")}
        default, tool_use = ((sources.get(name) or "").removesuffix("\n") for name in files)
    except (KeyError, TypeError, AttributeError, UnicodeDecodeError):
        raise InputError(
            f"The chat template in {folder} is damaged. Fix it, or set 'template' to chatml or alpaca."
        ) from None
    if default and tool_use:
        return f"{{% if tools %}}\n{tool_use}{{% else %}}\n{default}{{% endif %}}"
    return sources.get("default") or sources.get("tool_use")


def _from_formatter(formatter: Formatter) -> str:
    def given(name: str) -> str:
        return f"({name} if {name} is defined else {_literal(getattr(formatter, name))})"

    values = {"bot_name": given("bot_name"), "user_name": given("user_name")}
    values |= {"prompt": _literal(formatter.prompt), "memory": "known.memory", "message": "message.content"}

    def fill(template: str, only_with: str | None = None) -> str:
        parts, condition = ["''"], "true"
        for text, name, _, _ in string.Formatter().parse(template):
            parts += [_literal(text), values[name]] if name else [_literal(text)]
            if name and name == only_with:
                condition = values[name]
        return f"{{{{- ({' ~ '.join(parts)}) if {condition} else '' }}}}"

    return "\n".join(
        [
            # Loops, not filters: plain llama.cpp reads this from the GGUF file, and knows only part of Jinja.
            f"{{%- set known = namespace(memory={given('memory')}) %}}",
            "{%- for message in messages if message.role == 'system' and message.content %}",
            "{%- set known.memory = known.memory ~ ('\\n' if known.memory else '') ~ message.content %}",
            "{%- endfor %}",
            fill(formatter.memory_template, only_with="memory"),
            fill(formatter.prompt_template, only_with="prompt"),
            "{%- for message in messages if message.role != 'system' %}",
            "{%- if message.role == 'assistant' %}",
            fill(formatter.bot_template),
            "{%- else %}",
            fill(formatter.user_template),
            "{%- endif %}",
            "{%- endfor %}",
            "{%- if add_generation_prompt %}",
            fill(formatter.response_template),
            "{%- endif %}",
        ]
    )


def _literal(value: object) -> str:
    """A JSON value as a Jinja literal."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
