"""Turns a request into a plan for the engine, or refuses it."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from modelyard.chat.constraints import Constraints, Expectation, Grammar
from modelyard.chat.encoder import ChatEncoder, PromptTooLongError
from modelyard.chat.messages import Message, Tool, message_text
from modelyard.chat.pictures import is_data_url, picture_size, picture_urls, read_data_url
from modelyard.checkpoints.prompt_pictures import PromptPictures
from modelyard.core.errors import InputError
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import ChatRequest, Demands, GenerationRequest, Schema
from modelyard.serving.config import GenerationConfig, input_limit, may_become_json, output_limit
from modelyard.serving.engines.interface import EngineRequest
from modelyard.serving.reply_format import ReplyFormat, ReplyReader

_PLACEHOLDER = "probe0here"  # marks where a rendered reply is to be cut

_SEEDS = 2**31


@dataclass(frozen=True)
class Prefills:
    """Beginnings of a reply, as the model's template writes them, from which an engine can continue.

    Each public method returns the ids that follow the prompt, up to the part of the reply that it is named after.
    """

    encoder: ChatEncoder
    tools: list[Tool]
    variables: Mapping[str, Any]
    reasoning: str = ""

    def answer(self, begun: str = "") -> list[int]:
        """The ids of any reasoning, followed by `begun`, the first words of the answer."""
        return self._ids(
            self._text_before_placeholder({"role": "assistant", "content": begun + _PLACEHOLDER}),
            keep_space=bool(begun),
        )

    def tool_name(self) -> list[int]:
        return self._ids(self._text_before_placeholder(_call(_PLACEHOLDER, "{}")).removesuffix('"'))

    def arguments(self, name: str) -> list[int]:
        text = self._text_before_placeholder(_call(name, f'{{"{_PLACEHOLDER}": 0}}'))
        return self._ids(text[: max(text.rfind("{"), text.rfind("<"), 0)])

    def _text_before_placeholder(self, reply: Message) -> str:
        reply["reasoning_content"] = self.reasoning
        return self.encoder.reply_text(reply, self.tools or None, self.variables).rpartition(_PLACEHOLDER)[0]

    def _ids(self, text: str, *, keep_space: bool = False) -> list[int]:
        # A space is part of the token after it, so a model has never seen a prompt that ends in one.
        return self.encoder.reply_ids(text if keep_space else text.rstrip(" "), self.variables)


def _call(name: str, arguments: str) -> Message:
    call: Any = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@dataclass(frozen=True)
class ReplyPlan:
    """How one prompt is answered: `engine_request.replies` are sampled, and the best `keep` returned."""

    engine_request: EngineRequest
    keep: int
    messages: list[Message]
    """The conversation as the reward model reads it, which is without pictures."""
    tools: list[Tool] = field(default_factory=list)
    reply_format: ReplyFormat | None = None
    """None for a completion, which is plain text."""
    continues: bool = False
    """Whether the prompt ends inside the assistant's message."""
    demands: Demands = field(default_factory=Demands)
    prefills: Prefills | None = None
    window: int = 0
    expected: Expectation | None = None
    """What the model's training rows imply for this reply."""
    is_viable: Callable[[str], bool] | None = None
    """Whether a draft that begins with this text may yet be kept, where that can be told before its end."""
    dropped_messages: int = 0
    """How many of the chat's oldest messages the prompt had no room for."""

    def constrained_to(self, constraint: Schema | Grammar, prefill: list[int]) -> "ReplyPlan":
        """This plan, changed to continue from `prefill` under the constraint, and without stop words."""
        request, prompt = self.engine_request, [*self.engine_request.prompt, *prefill]
        constrained = replace(
            request,
            prompt=prompt,
            max_tokens=output_limit(request.sampling, self.window, len(prompt)),
            constraint=constraint,
            stop_words=(),
            shown_tokens={},
            ignore_eos=False,
        )
        return replace(self, engine_request=constrained, tools=[], is_viable=None)

    def may_decode_again(self, answer: str) -> bool:
        """Whether a draft whose answer begins like this may be replaced, and so cannot be streamed yet."""
        expected = self.expected
        return bool(self.demands or (expected and (expected.calls or expected.may_correct(answer))))

    def reader(self) -> ReplyReader:
        assert self.reply_format is not None
        return self.reply_format.reader(self.engine_request.prompt, self.tools)

    def answer(self, reply: str) -> str:
        """A whole reply's text without its reasoning."""
        if self.reply_format is None:
            return reply
        read = self.reply_format.reader(self.engine_request.prompt, []).read(reply, last=True)
        return str(read.get("content", ""))


class Planner:
    def __init__(
        self,
        encoder: ChatEncoder,
        defaults: GenerationConfig,
        window: int,
        can_rank: bool,
        constraints: Constraints | None = None,
    ) -> None:
        self._encoder = encoder
        self._defaults = defaults
        self._window = window
        self._format = ReplyFormat(encoder)
        self._can_rank = can_rank
        self._constraints = constraints
        self.sees = encoder.sight is not None
        self.max_input_tokens = input_limit(defaults, window)
        self._stop_tokens = {id: str(encoder.tokenizer.id_to_token(id)) for id in encoder.stop_ids}

    def chat(self, request: ChatRequest) -> ReplyPlan:
        messages = [message.plain() for message in request.messages]
        tools = [] if request.tool_choice == "none" else request.tools
        if tools and not self._format.call_form:
            message = "'tools' is not supported: this model's chat template writes calls in an unknown form."
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
        variables, demands = self._variables(request), self._demands(request, tools)
        prefills = Prefills(self._encoder, tools, variables)
        limit = input_limit(request.over(self._defaults), self._window)
        try:
            _check_pictures(picture_urls(messages))
            begun = _continuation_ids(messages, prefills, demands) if request.continues else []
            if request.continues:
                messages.pop()
            room = max(limit - len(begun), 0)
            prompt, dropped = self._encoder.fit_prompt(messages, tools or None, room, variables)
            system = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
            kept = [*messages[:system], *messages[system + dropped :]]
            pictures = PromptPictures.of(self._encoder, kept, tools or None, len(prompt), variables)
        except InputError as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLongError) else None
            raise ApiError(400, str(error), param="messages", code=code) from None
        engine_request = self._engine_request(request, prompt + begun)
        stop_texts = [] if request.ignore_eos else self._encoder.stop_texts_given(variables)
        engine_request = replace(
            engine_request,
            shown_tokens=self._format.shown_tokens(tools),
            stop_words=[*engine_request.stop_words, *stop_texts],
            pictures=pictures,
        )
        expected = self._expectation(request, messages, tools, demands)
        return ReplyPlan(
            engine_request,
            request.n,
            [message | {"content": message_text(message)} for message in messages],
            tools,
            self._format,
            request.continues,
            demands,
            prefills,
            self._window,
            expected,
            is_viable=None if tools else self._viability(demands, expected, variables),
            dropped_messages=dropped,
        )

    def completion(self, request: GenerationRequest, prompt: str | list[int]) -> ReplyPlan:
        if isinstance(prompt, str):
            ids, text = self._encoder.text(prompt), prompt
        else:
            self._check_ids(prompt, "prompt")
            if (sight := self._encoder.sight) and sight.token_id in prompt:
                message = f"prompt has the id {sight.token_id}, which stands for a picture. Send pictures in a chat."
                raise ApiError(400, message, param="prompt", code="invalid_parameter")
            ids, text = prompt, self._encoder.decode(prompt)
        if not ids:
            raise ApiError(400, "The prompt is empty.", param="prompt", code="invalid_parameter")
        if len(ids) > (limit := input_limit(request.over(self._defaults), self._window)):
            message = (
                f"The prompt has {len(ids)} tokens, and the limit is {limit}. Shorten it, or raise "
                f"max_input_tokens; a prompt and its reply share {self._window}."
            )
            raise ApiError(400, message, param="prompt", code="context_length_exceeded")
        return ReplyPlan(self._engine_request(request, ids), request.n, [{"role": "user", "content": text}])

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        if request.character and not self._encoder.reads("memory"):
            name = next(iter(request.character))
            message = f"'{name}' fills in a spec's formatter, and this model has none. Use a system message."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
        return {**request.chat_template_kwargs, **request.character}

    def _demands(self, request: ChatRequest, tools: list[Tool]) -> Demands:
        given = request.model_dump(include={"response_format", "tool_choice"}, by_alias=True)
        demands = Demands.of(given | {"tools": tools})
        # A continued message, or one that is not to end, cannot be one JSON value.
        by_default = request.response_format is None and not (request.continues or request.ignore_eos)
        return replace(demands, schema=self._defaults.json_schema) if by_default else demands

    def _expectation(
        self, request: ChatRequest, messages: list[Message], tools: list[Tool], demands: Demands
    ) -> Expectation | None:
        """The learned constraints give way to any format that the request or the spec asks for."""
        has_format = request.response_format is not None or demands.schema is not None
        if not self._constraints or has_format or request.continues or request.ignore_eos:
            return None
        return self._constraints.expect(messages, tools)

    def _viability(
        self, demands: Demands, expected: Expectation | None, variables: Mapping[str, Any]
    ) -> Callable[[str], bool] | None:
        only_labels = expected and expected.constraints.only_labels
        if (demands.schema is None and not only_labels) or self._encoder.may_reason(variables):
            return None
        return expected.may_become_label if expected else may_become_json

    def _engine_request(self, request: GenerationRequest, prompt: list[int]) -> EngineRequest:
        settings = request.over(self._defaults)
        logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
        self._check_ids(list(logit_bias), "logit_bias")
        return EngineRequest(
            prompt=prompt,
            replies=self._replies(request, settings),
            max_tokens=output_limit(settings, self._window, len(prompt)),
            sampling=settings,
            seed=secrets.randbelow(_SEEDS) if settings.seed is None else settings.seed % _SEEDS,
            stop_words=settings.stop,
            stop_tokens=self._stop_tokens,
            decode=self._encoder.decode,
            logit_bias=logit_bias,
            ignore_eos=request.ignore_eos,
            cache_prompt=request.cache_prompt,
            top_logprobs=request.alternatives,
        )

    def _replies(self, request: GenerationRequest, settings: GenerationConfig) -> int:
        if request.best_of and request.best_of < request.n:
            message = f"best_of ({request.best_of}) must be at least n ({request.n})."
            raise ApiError(400, message, param="best_of", code="invalid_parameter")
        if settings.best_of > request.n and not self._can_rank:
            message = (
                "best_of needs a reward model, and this endpoint has none. Use n to get several replies."
            )
            raise ApiError(400, message, param="best_of", code="unsupported_parameter")
        # Greedy replies are all alike, so there is nothing to choose from.
        return max(request.n, settings.best_of) if settings.effective_temperature else request.n

    def _check_ids(self, ids: list[int], param: str) -> None:
        if ids and max(ids) >= (size := self._encoder.vocabulary_size):
            message = f"{param} has the token id {max(ids)}, but this model's ids end at {size - 1}."
            raise ApiError(400, message, param=param, code="invalid_parameter")


def _check_pictures(urls: list[str]) -> None:
    """Refuse, by its number, a picture that is too large or is none. An endpoint never opens what a request names."""
    for number, url in enumerate(urls, 1):
        name = f"Picture {number}"
        if not is_data_url(url):
            raise InputError(
                f"{name} is given by its address. Send the file itself, as a base64 data: URL, or add its host to "
                "`pictures.allowed_hosts` in the settings and ask through the gateway."
            )
        picture_size(read_data_url(url, name), name)


def _continuation_ids(messages: list[Message], prefills: Prefills, demands: Demands) -> list[int]:
    """The prefill for a request that continues the assistant's last message."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last or len(messages) == 1:
        raise InputError("Only a reply of the assistant, with text and no calls, can be continued.")
    if demands:
        raise InputError("A message cannot be continued under a response format, or a strict or forced tool.")
    if not (message_text(last) or last.get("reasoning_content")):
        return []
    return replace(prefills, reasoning=last.get("reasoning_content", "")).answer(message_text(last))
