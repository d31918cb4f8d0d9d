"""Asks a model for a reply, for the command line and the Python API."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from modelyard.core.errors import InputError
from modelyard.serving.client import CHAT, Model, ModelError, OwnServer, Reply


def stream_reply(
    model: Model, request: dict[str, Any], warn: Callable[[str], None] = warnings.warn
) -> Iterator[str]:
    """Yields the answer as it arrives, without any reasoning."""
    try:
        for number, chunk in enumerate(model.stream(CHAT, request)):
            if number == 0 and (dropped := chunk.get("dropped_messages")):
                warn(
                    f"The chat is too long for this model, which did not read its {dropped} oldest messages."
                )
            yield Reply.of([chunk]).text
    except ModelError as error:
        if isinstance(model, OwnServer) and error.status in (401, 403, 404):  # a wrong key or model name
            raise InputError(error.detail) from None
        raise
