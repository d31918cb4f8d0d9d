"""Serves a classifier behind the chat API. Its reply is one token, the label, and that token's probability is the
classifier's calibrated confidence.

It stands in for a chat model, so it takes whatever callers send to one. Sampling parameters and token limits have no
effect, and a response format or a choice of tools narrows the labels that it may give.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from modelyard.chat.classifier import ClassifierConfig, Label, TextTokenizer
from modelyard.chat.messages import Message
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import ChatRequest, Demands, GenerationRequest
from modelyard.serving.config import GenerationConfig
from modelyard.serving.engines.interface import EngineRequest
from modelyard.serving.prompts import Planner, ReplyPlan
from modelyard.serving.reply_format import CallForm, ReplyReader


@dataclass(frozen=True)
class _LabelPlan(ReplyPlan):
    def reader(self) -> ReplyReader:
        return ReplyReader(None, CallForm("JSON") if self.tools else None, self.tools, [])


class ClassifierPlanner:
    sees = False

    def __init__(self, folder: Path, defaults: GenerationConfig) -> None:
        self._config, self._defaults = ClassifierConfig.of(folder), defaults
        self._tokenizer = TextTokenizer(folder, self._config.embedding)
        self.max_input_tokens = self._config.embedding.max_length
        self._replies = list(map(_as_reply, self._config.labels))
        names = {name for reply in self._replies for name in _called(reply)}
        self._tools = [{"type": "function", "function": {"name": name}} for name in names]
        # Callers repeat the same demands, and checking every label against a schema takes longer than classifying.
        self._excluded = lru_cache(64)(self._labels_that_fail)

    def chat(self, request: ChatRequest) -> ReplyPlan:
        if request.continues:
            message = "This model is a classifier, and cannot continue a reply. Send only the text."
            raise ApiError(400, message, param="continue_final_message", code="unsupported_parameter")
        asked = request.model_dump(include={"response_format", "tool_choice", "tools"}, by_alias=True)
        messages = [message.plain() for message in request.messages]
        ids = self._tokenizer.ids(self._config.rule.text(messages))
        return self._plan(request, ids, messages, self._excluded(json.dumps(asked)))

    def completion(self, request: GenerationRequest, prompt: str | list[int]) -> ReplyPlan:
        if isinstance(prompt, str):
            messages: list[Message] = [{"role": "user", "content": prompt}]
            return self._plan(request, self._tokenizer.ids(self._config.rule.text(messages)), messages, {})
        size = self._tokenizer.vocabulary_size
        if not 0 < len(prompt) <= self.max_input_tokens or max(prompt) >= size:
            message = f"A prompt of ids needs 1 to {self.max_input_tokens} of them, each below {size}."
            raise ApiError(400, message, param="prompt", code="invalid_parameter")
        return self._plan(request, prompt, [], {})

    def _plan(
        self,
        request: GenerationRequest,
        ids: list[int],
        messages: list[Message],
        excluded: Mapping[int, float],
    ) -> ReplyPlan:
        engine_request = EngineRequest(
            ids, request.n, 1, self._defaults, seed=0, logit_bias=excluded, top_logprobs=request.alternatives
        )
        return _LabelPlan(engine_request, request.n, messages, self._tools)

    def _labels_that_fail(self, asked_json: str) -> dict[int, float]:
        """A bias that rules out each label which the request's response format or tools do not allow."""
        asked = json.loads(asked_json)
        demands = Demands.of(asked)
        if asked["response_format"] is None and self._defaults.json_schema:
            demands = Demands(
                self._defaults.json_schema, demands.parameters, demands.strict, demands.must_call
            )

        offered = set() if asked["tool_choice"] == "none" else set(demands.parameters)
        if not (asked["tools"] or demands) and all(label.is_call for label in self._config.labels):
            return {}  # a bare text, as `predict` and the stress check send

        def problem(reply: dict[str, Any]) -> str | None:
            if missing := [name for name in _called(reply) if name not in offered]:
                return f"The reply calls {missing[0]!r:.80}, which the request does not offer."
            return demands.problem(reply)

        problems = list(map(problem, self._replies))
        if all(problems):
            message = (
                f"This model is a classifier, and none of its {len(problems)} labels meets this request. "
                f"{problems[0]} Send the response_format and tools that its training rows had."
            )
            param = "response_format" if asked["response_format"] else "tools"
            raise ApiError(400, message, param=param, code="unsupported_parameter")
        return {label: -math.inf for label, found in enumerate(problems) if found}


AnyPlanner = Planner | ClassifierPlanner


def _as_reply(label: Label) -> dict[str, Any]:
    if not label.is_call:
        return {"content": label.text}
    calls = value if isinstance(value := json.loads(label.text), list) else [value]
    functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in calls]
    return {"tool_calls": [{"function": function} for function in functions]}


def _called(reply: Mapping[str, Any]) -> list[str]:
    return [call["function"]["name"] for call in reply.get("tool_calls", ())]
