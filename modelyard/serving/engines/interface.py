"""What an endpoint asks of an engine. Engines get token ids and pictures, and never see a message or a template."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from modelyard.chat.constraints import Grammar
from modelyard.serving.config import GenerationConfig

if TYPE_CHECKING:
    from modelyard.checkpoints.prompt_pictures import PromptPictures

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class EngineRequest:
    """Asks an engine for replies to one prompt."""

    prompt: Sequence[int]
    replies: int
    max_tokens: int
    sampling: GenerationConfig
    """Only its temperature, filters and penalties are for the engine."""
    seed: int
    """The seed of the first reply; each further reply takes the next number."""
    stop_words: Sequence[str] = ()
    stop_tokens: Mapping[int, str] = field(default_factory=dict)
    """The ids that end a turn, with their text."""
    shown_tokens: Mapping[int, str] = field(default_factory=dict)
    """The special tokens to keep in the text. All others are left out of it."""
    decode: Callable[[Sequence[int]], str] = lambda ids: ""
    """The tokenizer's text for ids, without special tokens."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    cache_prompt: bool = True
    constraint: Mapping[str, Any] | Grammar | None = None
    """Only tokens that keep the reply within this JSON schema or grammar are sampled."""
    top_logprobs: int | None = None
    """How many alternatives to report with each token's log probability. None reports nothing."""
    adapter: Path | None = None
    """The adapter to generate with. It is always set for an engine that has adapters."""
    pictures: "PromptPictures | None" = None
    """The pictures whose tokens are in `prompt`. Only the engine of a checkpoint that sees is sent any."""


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the model itself: before any temperature, bias, filter or schema."""

    token: bytes
    logprob: float
    top: Sequence["Logprob"] = ()
    """The likeliest tokens in its place, likeliest first."""


@dataclass(frozen=True)
class Piece:
    """The next part of one reply, with its token counts so far. Only a reply's last piece has `finish`."""

    index: int
    text: str
    finish: Finish | None = None
    tokens: int = 0
    cached_tokens: int = 0
    logprobs: Sequence[Logprob] = ()
    """For the tokens sampled since the previous piece, except the token that ends the turn."""


@dataclass(frozen=True)
class Capacity:
    slots: int
    """Replies that can be decoded at once."""
    tokens: int
    """Tokens that all slots can hold together. Replies to one prompt share the prompt's tokens."""


@dataclass(frozen=True)
class EngineHealth:
    stalled: bool = False
    silent_seconds: float = 0
    """How long it has shown no sign of life."""


class Generator(Protocol):
    """The part of an engine that an endpoint uses once the engine is running."""

    @property
    def capacity(self) -> Capacity: ...

    def health(self) -> EngineHealth: ...

    def generate(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        """Yields the replies' pieces. Closing it stops the work. The caller keeps within `capacity`."""


class Engine(Generator, Protocol):
    async def start(self) -> None:
        """Return once it can generate."""

    async def adopt(self, adapters: Sequence[Path]) -> bool:
        """Try to load these unmerged adapters, and return whether it has them all. If not, it serves as before."""

    async def died(self) -> str:
        """Wait until the engine can no longer work, and say why."""

    async def close(self) -> None:
        """Free everything. Safe in any state."""
