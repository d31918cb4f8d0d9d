"""Validates the bodies of OpenAI's requests, and checks a reply against what its chat request demands.

A parameter that an endpoint cannot honour is refused with an error that names it.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from modelyard.chat.config import TemplateVariables
from modelyard.chat.messages import Message, Part, Tool, is_empty_system
from modelyard.chat.pictures import part_url, picture_part
from modelyard.core.errors import InputError
from modelyard.core.schema import parse
from modelyard.serving import config
from modelyard.serving.api_errors import ApiError
from modelyard.serving.config import JsonSchema, check_schema, violation

MAX_PROMPTS = 64

_BodyT = TypeVar("_BodyT", bound=BaseModel)
_TokenId = Annotated[int, Field(ge=0)]
_TopLogprobs = Annotated[int, Field(ge=0, le=20)]

_IGNORED = {
    *("model", "user", "metadata", "safety_identifier", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "prediction"),
    *("reasoning_effort", "reasoning", "reasoning_format", "include_reasoning", "thinking", "verbosity"),
    *("provider", "transforms", "usage", "session_id", "storage_routing", "access_programs", "extra_body"),
}
"""Parameters that are accepted and ignored, since they are only labels or hints. That includes `model`: an endpoint
has one model, whatever a client calls it.
"""
_IGNORED_IN_MESSAGES = {
    *("annotations", "parsed", "cache_control", "prompt_cache_breakpoint"),
    *("reasoning_details", "thinking_blocks", "extra_content", "provider_specific_fields"),
}
"""Caching hints, and the fields of a hosted model's reply that clients send back unchanged in the next turn."""
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "audio": (),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "repetition_penalty": (1,),
    "suffix": ("",),
    "web_search_options": (),
}
"""Unsupported parameters, each with the values that turn it off and are therefore accepted."""

INVALID_REPLY = "invalid_reply"
"""The error code that is returned in place of a reply that fails its request's `Demands`."""
PICTURES_NOT_SUPPORTED = "pictures_not_supported"
"""The error code with which a model that reads only text refuses a picture."""
_ANY_OBJECT: Mapping[str, Any] = {"type": "object"}

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}

Schema = Mapping[str, Any]


class Body(BaseModel):
    """Part of a request's body. As in OpenAI's API, null means the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class _StreamOptions(Body):
    model_config = ConfigDict(extra="ignore")

    include_usage: bool = False


class GenerationRequest(Body):
    temperature: config.Temperature | None = None
    top_p: config.TopP | None = None
    top_k: config.TopK | None = None
    min_p: config.MinP | None = None
    presence_penalty: config.Penalty | None = None
    frequency_penalty: config.Penalty | None = None
    stop: config.StopWords | None = None
    seed: config.Seed | None = None
    max_input_tokens: config.TokenCount | None = None
    max_output_tokens: config.TokenCount | None = None
    max_completion_tokens: config.TokenCount | None = None
    max_tokens: config.TokenCount | None = None
    best_of: config.ReplyCount | None = None
    n: config.ReplyCount = 1
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict, max_length=1024)
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    ignore_eos: bool = False
    cache_prompt: bool = True

    @property
    def alternatives(self) -> int | None:
        """How many alternative tokens to report with each log probability, or None if logprobs were not requested."""
        return None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def output_limit(self) -> tuple[str, int] | None:
        """The name and value of the smallest output limit in the request, which has three names for that limit."""
        names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        given = [(name, getattr(self, name)) for name in names if getattr(self, name)]
        return min(given, key=lambda limit: limit[1], default=None)

    def over(self, defaults: config.GenerationConfig) -> config.GenerationConfig:
        """The model's default settings, overridden by those that this request sets."""
        names = self.model_fields_set & config.GenerationConfig.model_fields.keys()
        changes = {name: getattr(self, name) for name in names}
        if limit := self.output_limit():
            changes["max_output_tokens"] = limit[1]
        return defaults.model_copy(update=changes)


class _FunctionCall(Body):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: str


class _ToolCall(Body):
    model_config = ConfigDict(extra="ignore")

    id: str | None = None
    type: Literal["function"]
    function: _FunctionCall


def _plain_part(part: Any) -> Part:
    """A part without its hints. A picture's `detail` is one, since a model sees at its own resolution."""
    if (url := part_url(part)) is not None:
        return picture_part(url)
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    raise ValueError(
        'a part must be {"type": "text", "text": ...} or {"type": "image_url", "image_url": {"url": ...}}, '
        f"got {kind!r:.40}."
    )


class _Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    prefix: bool = Field(False, exclude=True)  # Mistral's and DeepSeek's name for continue_final_message

    @model_validator(mode="before")
    @classmethod
    def _drop_hints(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {name: value for name, value in data.items() if name not in _IGNORED_IN_MESSAGES}
        if (refusal := kept.pop("refusal", None)) and not kept.get("content"):
            kept["content"] = refusal
        if kept.get("reasoning_content"):  # some providers give it under both names
            kept.pop("reasoning", None)
        return kept

    @field_validator("content", mode="before")
    @classmethod
    def _check_parts(cls, content: Any) -> Any:
        if content is None or isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("must be text, or a list of parts.")
        return list(map(_plain_part, content))

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if self.content is None and not (self.tool_calls or self.reasoning_content):
            raise ValueError("a message needs 'content'.")
        return self

    def plain(self) -> Message:
        fields: Any = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        role = "system" if self.role == "developer" else self.role
        message: Message = fields | {"role": role, "content": self.content or ""}
        return message


class _NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    """Has no effect, because every schema is enforced."""
    schema_: JsonSchema | None = Field(None, alias="schema")


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('a schema goes in {"type": "json_schema", "json_schema": {"schema": ...}}.')
        return self


class ChatRequest(GenerationRequest):
    messages: list[_Message] = Field(min_length=1, max_length=4096)
    tools: list[Tool] = Field(default_factory=list, max_length=128)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    bot_name: str | None = Field(None, max_length=200)
    user_name: str | None = Field(None, max_length=200)
    memory: str | None = Field(None, max_length=200_000)

    @property
    def continues(self) -> bool:
        return self.continue_final_message or self.messages[-1].prefix

    @property
    def character(self) -> dict[str, str]:
        """The fields of the spec's formatter that this request sets."""
        return self.model_dump(include={"bot_name", "user_name", "memory"}, exclude_none=True)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @field_validator("tool_choice")
    @classmethod
    def _names_a_tool(cls, choice: str | dict[str, Any], info: ValidationInfo) -> str | dict[str, Any]:
        names = [tool["function"]["name"] for tool in info.data.get("tools", ())]
        match choice:
            case "auto" | "none":
                return choice
            case "required" if names:
                return choice
            case {"type": "function", "function": {"name": name}} if name in names:
                return choice
            case "required" | {"type": "function", "function": {"name": _}}:
                raise ValueError("asks for a call to a tool that 'tools' does not hold.")
        raise ValueError('must be auto, none, required or {"type": "function", "function": {"name": ...}}.')

    @field_validator("add_generation_prompt")
    @classmethod
    def _opens_or_continues(cls, opens: bool, info: ValidationInfo) -> bool:
        if not (opens or info.data.get("continue_final_message")):
            raise ValueError("can be false only together with continue_final_message.")
        return opens

    @field_validator("messages")
    @classmethod
    def _drop_empty_system(cls, messages: list[_Message]) -> list[_Message]:
        kept = [message for message in messages if not is_empty_system(message.plain())]
        if not kept:
            raise ValueError("there is only an empty system message. Add one from the user.")
        return kept

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[Tool]) -> list[Tool]:
        for tool in tools:
            function = tool.get("function") if tool.get("type") == "function" else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError('each must be {"type": "function", "function": {"name": ...}}.')
            if function.get("strict") and isinstance(function.get("parameters"), dict):
                check_schema(function["parameters"])
        # A chat template prints the whole tool, so a hint in it would change the prompt.
        return [{name: part for name, part in tool.items() if name != "cache_control"} for tool in tools]


class CompletionRequest(GenerationRequest):
    prompt: list[str | list[_TokenId]] = Field(min_length=1, max_length=MAX_PROMPTS)
    logprobs: _TopLogprobs | None = None

    # These are chat parameters, so only the values that turn them off are accepted.
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    top_logprobs: Literal[0] = 0

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_off(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, prompt: Any) -> Any:
        many = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if many else [prompt]


def json_object(body: bytes) -> dict[str, Any]:
    try:
        data = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    return data


def read_request(kind: type[_BodyT], data: Mapping[str, Any]) -> _BodyT:
    for name, off in _UNSUPPORTED.items():
        value = data.get(name)
        if value is not None and value not in off:
            message = f"The parameter '{name}' is not supported. Leave it out."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
    ignored = _IGNORED | _UNSUPPORTED.keys()
    fields = {name: value for name, value in data.items() if name not in ignored}
    try:
        return parse(kind, fields, "request")
    except InputError as error:
        first = _first_invalid_field(error.__context__)
        message = "\n".join(line.removeprefix("request: ") for line in str(error).splitlines()[:5])
        raise ApiError(400, message, param=first, code="invalid_parameter") from None


def _first_invalid_field(error: BaseException | None) -> str | None:
    place = error.errors()[0]["loc"] if isinstance(error, ValidationError) else ()
    return str(place[0]) if place else None


# Checking a reply against its request


def reply_problem(request: Mapping[str, Any], message: Mapping[str, Any]) -> str | None:
    """Why a reply does not meet the demands of the chat request with this body, or None if it does."""
    return Demands.of(request).problem(message)


@dataclass(frozen=True)
class Demands:
    """What a chat request demands of its reply: a format, a tool call, or arguments that fit a strict tool."""

    schema: Schema | None = None
    """The schema that the answer must fit, unless the reply calls a tool."""
    parameters: Mapping[str, Schema] = field(default_factory=dict)
    """The schema of each tool's arguments."""
    strict: frozenset[str] = frozenset()
    must_call: tuple[str, ...] = ()
    """The reply must call one of these tools, if there are any."""

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> "Demands":
        """Reads the demands from a request's body. Malformed parts of the body are ignored."""
        schema: Schema | None = None
        match request.get("response_format"):
            case {"type": "json_schema", "json_schema": {"schema": dict(given)}}:
                schema = given
            case {"type": "json_schema" | "json_object"}:
                schema = _ANY_OBJECT
        parameters, strict = {}, set()
        for tool in tools if isinstance(tools := request.get("tools"), list) else ():
            match tool:
                case {"function": {"name": str(name)} as function}:
                    given = function.get("parameters")
                    parameters[name] = {
                        **_ANY_OBJECT,
                        **(given if isinstance(given, dict) else _NO_ARGUMENTS),
                    }
                    strict |= {name} if function.get("strict") else set()
        must_call: tuple[str, ...] = ()
        match request.get("tool_choice"):
            case "required":
                must_call = tuple(parameters)
            case {"function": {"name": str(name)}}:
                must_call = (name,)
        return cls(schema, parameters, frozenset(strict), must_call)

    def __bool__(self) -> bool:
        return self.schema is not None or bool(self.strict or self.must_call)

    def of_draft(self) -> "Demands":
        """The stricter demands that an unconstrained draft must meet to be kept.

        The arguments of a forced call must also fit the tool's parameters, if those are a valid schema.
        """
        forced = set()
        for name in self.must_call:
            with suppress(ValueError):
                check_schema(dict(self.parameters[name]))
                forced.add(name)
        return replace(self, strict=self.strict | forced)

    def problem(self, message: Mapping[str, Any]) -> str | None:
        if calls := message.get("tool_calls"):
            return next(filter(None, map(self.call_problem, calls)), None)
        if self.must_call:
            return "The reply calls no tool, though tool_choice asks for a call."
        if self.schema is not None and (wrong := violation(self.schema, str(message.get("content") or ""))):
            return f"The reply does not fit the response format: {wrong}"
        return None

    def call_problem(self, call: Mapping[str, Any]) -> str | None:
        match call:
            case {"function": {"name": str(name), "arguments": str(arguments)}}:
                if self.must_call and name not in self.must_call:
                    return f"The reply calls {name!r:.80}, which tool_choice does not allow."
                wrong = violation(self.parameters[name] if name in self.strict else _ANY_OBJECT, arguments)
                return wrong and f"The arguments for {name!r:.80} do not fit its parameters: {wrong}"
        return "The reply calls a tool without a name or without arguments." if self.parameters else None
