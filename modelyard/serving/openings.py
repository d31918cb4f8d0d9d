"""The beginnings of a reply, as the model's template writes them, from which an engine can carry on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message, Tool

_HERE = "probe0here"


@dataclass(frozen=True)
class Openings:
    """Each method gives the ids that follow a prompt, up to the point that it names."""

    encoder: ChatEncoder
    tools: list[Tool]
    variables: Mapping[str, Any]
    reasoning: str = ""

    def answer(self, begun: str = "") -> list[int]:
        """Through any reasoning, and through the words with which the answer begins."""
        return self._ids(
            self._before({"role": "assistant", "content": begun + _HERE}), keep_space=bool(begun)
        )

    def tool_name(self) -> list[int]:
        return self._ids(self._before(_call(_HERE, "{}")).removesuffix('"'))

    def arguments(self, name: str) -> list[int]:
        text = self._before(_call(name, f'{{"{_HERE}": 0}}'))
        return self._ids(text[: max(text.rfind("{"), text.rfind("<"), 0)])

    def _before(self, reply: Message) -> str:
        reply["reasoning_content"] = self.reasoning
        return self.encoder.reply_text(reply, self.tools or None, self.variables).rpartition(_HERE)[0]

    def _ids(self, text: str, *, keep_space: bool = False) -> list[int]:
        # A space belongs to the token after it, so a model has never seen one end a prompt.
        return self.encoder.reply_ids(text if keep_space else text.rstrip(" "), self.variables)


def _call(name: str, arguments: str) -> Message:
    call: Any = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
