"""All that an endpoint needs to start. It never opens the registry or the settings."""

import hashlib
from pathlib import Path

from pydantic import Field

from modelyard.chat.config import ChatFormat
from modelyard.checkpoints.programs import Programs
from modelyard.core.formats import Stored
from modelyard.core.trust import Trust
from modelyard.serving.config import GenerationConfig


class Bundle(Stored):
    model: str = Field(min_length=1)
    """The submission's id."""
    attempt: int = Field(default=1, ge=0)
    """Tells a redeployed endpoint from the one before it."""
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
        """Changes whenever its members do."""
        return hashlib.sha256(self.model_dump_json(include={"members"}).encode()).hexdigest()[:16]

    def within(self, folder: Path) -> "Bundle":
        """This bundle with absolute folders, so that none is ever taken for a Hub id or for an option."""
        folders = {
            name: str((folder / path).resolve(strict=True))
            for name in ("checkpoint", "reward_model")
            if (path := getattr(self, name))
        }
        return self.model_copy(update=folders | {"members": [each.within(folder) for each in self.members]})


def member_path(model: str, attempt: int) -> str:
    """Where a member's routes are, below the address of the engine that it shares."""
    return f"/members/{model}.{attempt}"
