"""The `generation` block of a spec: the defaults of an endpoint, which a request may override."""

from typing import Annotated, Self

from pydantic import Field

from modelyard.core.schema import Section
from modelyard.serving.json_schemas import JsonSchema

MAX_REPLIES = 16
_USUAL_TEMPERATURE = 0.7

Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=0, le=1_000_000)]
MinP = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
StopWords = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]
TokenCount = Annotated[int, Field(ge=1, le=2**20)]
ReplyCount = Annotated[int, Field(ge=1, le=MAX_REPLIES)]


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
        return _USUAL_TEMPERATURE if self.temperature is None else self.temperature

    def fitted_to(self, exact_share: float) -> Self:
        """These settings with a temperature: greedy if most rows teach a label, JSON or a tool call.

        Such a reply is right or wrong, so sampling can only spoil it. A spec that sets `best_of` or a filter
        has asked for sampling.
        """
        if self.temperature is not None:
            return self
        sampling = {"best_of", "top_k", "top_p", "min_p"}
        asks_to_sample = self.model_dump(include=sampling, exclude_defaults=True)
        is_greedy = not asks_to_sample and (self.json_schema or exact_share >= 0.5)
        return self.model_copy(update={"temperature": 0.0 if is_greedy else _USUAL_TEMPERATURE})
