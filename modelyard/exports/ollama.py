"""A Modelfile for Ollama, whose templates are Go's and not Jinja."""

import json
import re

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message
from modelyard.serving.config import GenerationConfig

_SYSTEM: Message = {"role": "system", "content": "probe0system"}
_QUESTION: Message = {"role": "user", "content": "probe0question"}
_ANSWER: Message = {"role": "assistant", "content": "probe0answer"}
_PROBES = re.compile("probe0(?:system|question|answer)")


def modelfile(
    weights: str, encoder: ChatEncoder, generation: GenerationConfig, context_length: int
) -> tuple[str, list[str]]:
    """The Modelfile, and what its reader should know."""
    template, notes = _template(encoder)
    longest_prompt = generation.max_input_tokens or context_length
    parameters: list[tuple[str, object]] = [
        ("num_ctx", min(context_length, longest_prompt + generation.max_output_tokens)),
        ("num_predict", generation.max_output_tokens),
        ("repeat_penalty", 1.0),  # Ollama's default is 1.1, and the endpoint has none
        *generation.model_dump(
            include={
                "temperature",
                "top_p",
                "top_k",
                "min_p",
                "presence_penalty",
                "frequency_penalty",
                "seed",
            },
            exclude_none=True,
        ).items(),
    ]
    tokens = [str(encoder.tokenizer.id_to_token(id)) for id in encoder.stop_ids]
    for stop in dict.fromkeys([*tokens, *encoder.stop_texts, *generation.stop]):
        if '"' in stop:
            notes.append(f"The stop word {stop!r} is left out, since a Modelfile cannot escape its quote.")
        else:
            parameters.append(("stop", f'"{stop}"'))
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""']
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in parameters), ""]), notes


def _template(encoder: ChatEncoder) -> tuple[str, list[str]]:
    """A Go template made of what the model's own writes around each message, and where the two differ."""
    start = "".join(str(encoder.tokenizer.id_to_token(id)) for id in encoder.text(""))

    def around(*messages: Message) -> list[str]:
        return _PROBES.split(encoder.prompt_text(messages).removeprefix(start))  # Ollama adds that token

    opening, before_answer, after_answer, *_, ending = around(_QUESTION, _ANSWER, _QUESTION)
    *with_system, _ = around(_SYSTEM, _QUESTION)
    notes = []
    longer = around(_SYSTEM, *[_QUESTION, _ANSWER] * 2, _QUESTION)
    if longer != [*with_system, *[before_answer, after_answer] * 2, ending]:
        notes.append(
            "This chat format moves the system prompt, or rewrites earlier turns, as a chat grows. "
            "Ollama's template does not, so its prompts differ from the endpoint's after the first reply."
        )
    template = (
        f"{{{{ if .System }}}}{'{{ .System }}'.join(map(_literal, with_system))}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}"
        '\n{{- range .Messages }}\n{{- if eq .Role "assistant" }}'
        f"{_literal(before_answer)}{{{{ .Content }}}}{_literal(after_answer)}"
        '\n{{- else if ne .Role "system" }}{{ .Content }}{{ end }}\n{{- end }}'
    )
    return template + _literal(ending), notes


def _literal(text: str) -> str:
    """Text as a Go string, in which no braces or quotes of its own can end the template."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
