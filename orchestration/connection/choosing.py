"""Chooses between a gateway and a home."""

import os
from typing import TYPE_CHECKING, TypeAlias

from modelyard.core.errors import InputError
from modelyard.core.home import Home
from orchestration.connection.opening import KEY_VARIABLE, URL_VARIABLE, open_yard

if TYPE_CHECKING:
    from orchestration.connection.local import Local
    from orchestration.connection.remote import Remote

Connection: TypeAlias = "Local | Remote"
"""A `Service`, plus the operations that need this machine's files or processes."""


def gateway_url() -> str | None:
    return os.environ.get(URL_VARIABLE, "").strip() or None


def connect(home: Home | None = None) -> Connection:
    """The given home, or else the gateway that the environment names, or else the default home."""
    if home is None and (url := gateway_url()):
        from orchestration.connection.remote import Remote

        return Remote(url, os.environ.get(KEY_VARIABLE, "").strip() or None)
    from orchestration.connection.local import Local

    return Local(open_yard(home))


def require_local(what: str) -> None:
    if gateway_url():
        raise InputError(f"{what} needs the server's own machine. Run it there, or unset {URL_VARIABLE}.")
