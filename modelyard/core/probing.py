"""Fetches the status of modelyard's own servers, without importing a library that would slow a command's start."""

import http.client
import json
import urllib.request
from typing import Any

# Ignore any proxy in the environment, which is meant for outside hosts.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def ask(url: str, timeout: float = 5) -> dict[str, Any] | None:
    """The JSON object at `url`, or None if the request fails or returns anything else."""
    try:
        with _OPENER.open(url, timeout=timeout) as response:
            answer = json.load(response)
    except (OSError, ValueError, http.client.HTTPException):
        return None
    return answer if isinstance(answer, dict) else None
