"""Where a template ends the assistant's turn, and the text that the model must write for one."""

from dataclasses import dataclass

from modelyard.chat.controls import ControlTokenizer
from modelyard.chat.dialect import Turn
from modelyard.chat.messages import Tool
from modelyard.chat.sandbox import ChatTemplate
from modelyard.errors import InputError

_QUESTION: Turn = {"role": "user", "content": "probe0question"}
_ANSWER = "probe0answer"


@dataclass(frozen=True)
class Ending:
    token_id: int | None
    """The control token that follows a reply, if the template writes one."""
    stop_texts: list[str]
    """Plain text which shows that the model has gone past its reply."""


def find_ending(template: ChatTemplate, tokenizer: ControlTokenizer) -> Ending:
    exchange = [_QUESTION, {"role": "assistant", "content": _ANSWER}]
    closing = template.render(exchange, open_reply=False).partition(_ANSWER)[2]
    onward = template.render([*exchange, _QUESTION], open_reply=True).partition(_ANSWER)[2]
    gap = onward.partition(_QUESTION["content"])[0]

    def controls_in(text: str) -> list[int]:
        return [id for id in tokenizer.encode(text) if id in tokenizer.controls]

    # Some templates write nothing after a reply: the token that opens the user's turn ends it.
    ends = controls_in(closing) or controls_in(gap)
    if not ends:
        text = (closing if closing.strip() else gap).rstrip()
    elif len(controls_in(gap)) == 1:
        text = gap.partition(tokenizer.controls[ends[0]])[2].rstrip()
    else:
        text = ""
    # After a control token, a bare role name such as "user" would also match within a reply.
    telling = text.strip() and not text.strip().isalnum()
    return Ending(ends[0] if ends else None, [text] if telling else [])


def reply_text(template: ChatTemplate, prompt: str, turns: list[Turn], tools: list[Tool] | None) -> str:
    """What follows `prompt` when the model writes the last of `turns`. It may go on past the end of turn."""
    reply = turns[-1]
    whole = template.render(turns, tools, open_reply=False)
    if not whole.startswith(prompt):
        # Mistral moves the system prompt and the tools about. Without them, its replies can be told apart.
        prompt = template.render([_QUESTION], open_reply=True)
        whole = template.render([_QUESTION, reply], open_reply=False)
    if whole.startswith(prompt) and _squeezed(reply["content"]) in _squeezed(whole[len(prompt) :]):
        return whole[len(prompt) :]

    # The template writes a past reply otherwise than it asks for a new one, as when it hides reasoning.
    _, found, closing = template.render(
        [_QUESTION, reply | {"content": _ANSWER}], open_reply=False
    ).partition(_ANSWER)
    if found:
        return _after_opened_reasoning(prompt, reply["content"]) + closing
    if "tool_calls" in reply and whole.startswith(prompt):
        return whole[len(prompt) :]
    raise InputError(
        f"{template.origin} does not write this reply of the assistant, so there is nothing to learn from. "
        "Set 'template' to one that does, such as chatml."
    )


def _after_opened_reasoning(prompt: str, content: str) -> str:
    if not prompt.rstrip().endswith("<think>"):
        return content
    if "</think>" not in content:
        return f"\n</think>\n\n{content}"
    return content.lstrip().removeprefix("<think>").removeprefix(prompt[len(prompt.rstrip()) :])


def _squeezed(text: str) -> str:
    return "".join(text.split())
