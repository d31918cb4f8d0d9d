"""The `external` and `functions` blocks of the settings: what a spec without weights can name."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field

from modelyard.core.schema import Section
from modelyard.evaluation.config import FUNCTION_ADDRESS, ApiSettings


class ExternalSettings(ApiSettings):
    """A model behind an OpenAI-compatible API."""

    timeout_seconds: float = Field(600, gt=0, le=3600)
    """How long it may send nothing."""
    max_tokens_name: Literal["max_tokens", "max_completion_tokens"] | None = None
    """The name under which a chat's `max_tokens` is sent. Left out, the newer one goes only to OpenAI and Azure."""

    @property
    def limit_name(self) -> str:
        """OpenAI's reasoning models know this limit only by its newer name, and many other servers by its older."""
        is_openai = (urlsplit(self.url).hostname or "").endswith((".openai.com", ".azure.com"))
        return self.max_tokens_name or ("max_completion_tokens" if is_openai else "max_tokens")


class FunctionSettings(Section):
    """A function of your own, `(request, ask) -> reply`."""

    function: str = Field(pattern=FUNCTION_ADDRESS)
    """`package.module:name`, or `file.py:name`, relative to the home."""
    timeout_seconds: float = Field(600, gt=0, le=3600)
    """How long it may take to return, or to yield its next text."""
