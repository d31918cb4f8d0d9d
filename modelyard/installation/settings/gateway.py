"""The `gateway` block of the settings."""

from typing import Literal

from pydantic import Field

from modelyard.core.schema import Section


class GatewaySettings(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on. Any but loopback needs an API key: see `modelyard keys create`."""
    port: int = Field(default=0, ge=0, le=65535)
    """The port to listen on. 0 picks a free one."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """The DNS names by which browsers, or a reverse proxy, reach the gateway."""
    public_chat: bool = False
    """Let anyone chat and vote without a key, even once there are keys."""
    voter_identity: Literal["claimed", "caller"] = "claimed"
    """Who counts as one voter: the `voter` that a client gives, or else only its key or its address."""
    keep_text: bool = True
    """Store the text of battles and of replies that get a thumb. Training on votes needs it."""
    connect_timeout_seconds: float = Field(default=5, gt=0, le=600)
    """How long an endpoint may take to accept a connection, or to say whether it is at work."""
    reply_timeout_seconds: float = Field(default=120, gt=0, le=86400)
    """How long an endpoint may send nothing, before its reply or within a stream, unless it is still at work."""
    start_timeout_seconds: float = Field(default=300, gt=0, le=86400)
    """How long a request waits for a sleeping or dead endpoint to start."""
    drain_seconds: int = Field(default=30, ge=0, le=3600)
    """How long open requests may take to finish after SIGTERM."""
    max_body_bytes: int = Field(default=2 << 20, ge=1024, le=1 << 30)
    """The largest request, other than an upload."""
    max_request_tokens: int | None = Field(default=None, ge=1)
    """The most tokens that one request may ask a model for: its prompts, times `n` or `best_of`, times `max_tokens`.
    Left out, 32,768, or 131,072 for a model without weights, and a single reply is cut there rather than refused."""
    max_upload_bytes: int = Field(default=512 << 20, ge=1024, le=1 << 40)
    """The largest dataset upload."""
    history_days: float = Field(default=7, gt=0, le=3650)
    """How long a reply counts in the traffic figures, can get a thumb, and ties its chat to its model."""
    log_requests_days: float | None = Field(default=None, gt=0, le=3650)
    """Keep every request and its reply for this long, to look at and to train on. Left out, none is kept."""
