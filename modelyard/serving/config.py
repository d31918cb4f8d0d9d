"""An endpoint's configuration: JSON schemas, generation defaults, the token limits that follow, and the bundle."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import jsonschema_rs
from pydantic import AfterValidator, Field
from pydantic_core import from_json, to_json

from modelyard.chat.config import ChatFormat
from modelyard.checkpoints.config import Programs
from modelyard.core.formats import Stored
from modelyard.core.schema import Section, Trust

_LONGEST_SCHEMA = 100_000
_MAX_TRAILING_WHITESPACE = 256

MAX_REPLIES = 16
_DEFAULT_TEMPERATURE = 0.7

Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=0, le=1_000_000)]
MinP = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
StopWords = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]
TokenCount = Annotated[int, Field(ge=1, le=2**20)]
ReplyCount = Annotated[int, Field(ge=1, le=MAX_REPLIES)]

_SMALLEST_WINDOW = 4096  # lets a request ask for more than the spec's defaults
_MIN_INPUT_TOKENS = 2048
_SPARE_TOKENS = 1  # llama.cpp ends a reply one token before its context is full


# JSON schemas, from requests and specs


def check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(schema)) > _LONGEST_SCHEMA:
        raise ValueError(f"the schema is over the limit of {_LONGEST_SCHEMA:,} characters.")
    try:
        _validator(schema)
    except ValueError as error:
        raise ValueError(f"this is not a valid JSON schema: {_explained(error, 'schema')}") from None
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(check_schema)]


def violation(schema: Mapping[str, Any], text: str) -> str | None:
    """Why the text is not JSON that fits the schema, or None if it is."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return f"it is not JSON ({error})."
    try:
        _validator(schema).validate(value)
    except ValueError as error:
        return _explained(error, "$")
    return None


def may_become_json(text: str) -> bool:
    """Whether the text is valid JSON or a prefix of it, and does not end in a long run of white space."""
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return str(error).startswith("EOF") and len(text) - len(text.rstrip()) < _MAX_TRAILING_WHITESPACE
    return True


def _validator(schema: Mapping[str, Any]) -> Any:
    return jsonschema_rs.validator_for(dict(schema), offline=True)  # a `$ref` must not fetch anything


def _explained(error: ValueError, root: str) -> str:
    place = ".".join(map(str, [root, *getattr(error, "instance_path", ())]))
    return f"at {place[:100]}, {getattr(error, 'message', str(error))[:300]}."


# The `generation` block of a spec. It holds an endpoint's defaults, which a request may override.


class GenerationConfig(Section):
    temperature: Temperature | None = None
    """How freely tokens are sampled; 0 takes the likeliest. Left out, 0 for labels, JSON or tool calls, else 0.7."""
    top_p: TopP = 1.0
    """Sample among the likeliest tokens that together have this probability. 1 turns it off."""
    top_k: TopK = 40
    """Sample among this many of the likeliest tokens. 0 turns it off."""
    min_p: MinP = 0.0
    """Drop tokens less likely than this share of the likeliest one. 0 turns it off."""
    presence_penalty: Penalty = 0.0
    """Taken off the logit of each token that has appeared."""
    frequency_penalty: Penalty = 0.0
    """Taken off the logit of a token for each time that it has appeared."""
    stop: StopWords = Field(default_factory=list)
    """Stop words: a reply ends before the first of these."""
    seed: Seed | None = None
    """Makes sampling repeatable. Left out, each request draws its own."""
    max_input_tokens: TokenCount | None = None
    """The longest prompt. A longer chat loses its oldest messages. Left out, what the model and the memory allow."""
    max_output_tokens: TokenCount = 512
    """The longest reply. Shrinks to fit a short context."""
    best_of: ReplyCount = 1
    """Sample this many replies and return the one that the reward model prefers."""
    json_schema: JsonSchema | None = None
    """The JSON schema that chat replies are held to, unless a request gives its own `response_format`."""

    @property
    def effective_temperature(self) -> float:
        return _DEFAULT_TEMPERATURE if self.temperature is None else self.temperature

    def fitted_to(self, exact_share: float) -> Self:
        """Fills in a temperature if none is set: 0 if most training rows teach a label, JSON or a tool call.

        `exact_share` is the share of such rows. Such a reply is right or wrong, so sampling can only make it worse. A
        spec that sets `best_of`, `top_k`, `top_p` or `min_p` is taken to want sampling.
        """
        if self.temperature is not None:
            return self
        sampling = {"best_of", "top_k", "top_p", "min_p"}
        asks_to_sample = self.model_dump(include=sampling, exclude_defaults=True)
        is_greedy = not asks_to_sample and (self.json_schema or exact_share >= 0.5)
        return self.model_copy(update={"temperature": 0.0 if is_greedy else _DEFAULT_TEMPERATURE})


# Token limits. The window is the part of a model's context that a prompt and its reply share.


def window_for(defaults: GenerationConfig, context_length: int) -> int:
    """The smallest window that an endpoint may have, however little memory there is."""
    wanted = (defaults.max_input_tokens or _MIN_INPUT_TOKENS) + defaults.max_output_tokens + _SPARE_TOKENS
    return min(context_length, max(wanted, _SMALLEST_WINDOW))


def input_limit(settings: GenerationConfig, window: int) -> int:
    """The longest prompt. If the two limits conflict, up to a quarter of the window is reserved for the reply."""
    for_reply = max(1, min(settings.max_output_tokens, window // 4))
    return min(settings.max_input_tokens or window, window - _SPARE_TOKENS - for_reply)


def output_limit(settings: GenerationConfig, window: int, prompt_tokens: int) -> int:
    """The longest reply, which may use all of the window that the prompt leaves free."""
    return min(settings.max_output_tokens, window - _SPARE_TOKENS - prompt_tokens)


# The bundle holds everything that an endpoint needs to start, so it never opens the registry or the settings.


class Bundle(Stored):
    model: str = Field(min_length=1)
    """The submission's id."""
    attempt: int = Field(default=1, ge=0)
    """Distinguishes a redeployed endpoint from the one before it."""
    checkpoint: str
    """The checkpoint's folder. A relative path is relative to the bundle."""
    reward_model: str | None = None
    """The folder of a sequence-classification model that ranks `best_of` replies."""
    chat_format: ChatFormat = Field(default_factory=ChatFormat)
    """How messages become a prompt."""
    generation: GenerationConfig = Field(default_factory=GenerationConfig)
    """The defaults for requests."""
    trust: Trust = Field(default_factory=Trust)
    """What the models' files may do."""
    slots: int | None = Field(default=None, ge=1, le=1024)
    """Replies decoded at once. Left out, 16, or 128 on vLLM. Only vLLM takes more than 256."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads of the engine. Left out, the CPUs that the process may really use."""
    gpus: int = Field(default=1, ge=0, le=64)
    """GPUs that the engine splits the model across."""
    max_waiting: int = Field(default=64, ge=0, le=100_000)
    """Requests that may wait for a slot. One more gets 429."""
    drain_seconds: float = Field(default=30, ge=0, le=3600)
    """How long open requests may take to finish after SIGTERM."""
    programs: Programs = Field(default_factory=Programs)
    """Where vLLM and `llama-server` are."""
    stall_seconds: float = Field(default=30, gt=0)
    """How long the engine may show no sign of life before it is killed."""
    speculate: bool = False
    """Whether llama.cpp drafts tokens from n-grams."""
    linger_seconds: float = Field(default=0, ge=0)
    """How long new requests are still taken after SIGTERM, while a cluster moves its routes to a successor."""
    key_sha256: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    """The SHA-256 of the key that every route but /health asks for. It is required beyond loopback."""
    keyless_until: str | None = None
    """A file's absolute path. Until that file exists, callers on this machine need no key."""
    max_body_bytes: int | None = Field(default=None, ge=1)
    """The largest request. Left out, 32 MiB, of which 2 MiB may be other than pictures."""
    max_request_tokens: int = Field(default=0, ge=0)
    """Raises the limit on the tokens that one request may ask for, if it is above the default."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """More names that clients may use for an endpoint on loopback, such as a reverse proxy's."""
    members: list["Bundle"] = Field(default_factory=list)
    """The adapters that share an engine on this checkpoint. Each is an endpoint, at its `path`."""

    @property
    def path(self) -> str:
        return member_path(self.model, self.attempt)

    @property
    def revision(self) -> str:
        """A hash that changes whenever the members do."""
        return hashlib.sha256(self.model_dump_json(include={"members"}).encode()).hexdigest()[:16]

    def within(self, folder: Path) -> "Bundle":
        """This bundle with absolute folders, so that none can be mistaken for a Hub id or a command-line option."""
        folders = {
            name: str((folder / path).resolve(strict=True))
            for name in ("checkpoint", "reward_model")
            if (path := getattr(self, name))
        }
        return self.model_copy(update=folders | {"members": [each.within(folder) for each in self.members]})


def member_path(model: str, attempt: int) -> str:
    """The path prefix of a member's routes, under the address of the engine that it shares."""
    return f"/members/{model}.{attempt}"
