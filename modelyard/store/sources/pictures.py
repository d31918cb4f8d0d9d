"""Fetches a picture that a row or a request names by its URL, if the settings allow that host.

Whoever writes a row or a request chooses the URL. Without a list of hosts, they could make this machine read from
services that only it can reach.
"""

import tempfile
import time
from collections.abc import Collection
from pathlib import Path

import httpx

from modelyard.chat.pictures import PictureError, check_file_size
from modelyard.core.errors import InputError, TransientError
from modelyard.core.reporting import SILENT
from modelyard.store.sources.remote import TIMEOUT_SECONDS, PinnedSource, fetch_files

_MAX_REDIRECTS = 5


def host_of(url: str) -> str | None:
    """The entry of `pictures.allowed_hosts` that a URL needs, or None if it is not a URL that can be fetched."""
    try:
        parsed = httpx.URL(url)  # the parser that also makes the connection, so the two cannot disagree
    except (httpx.InvalidURL, UnicodeError):
        return None
    if not parsed.raw_host or parsed.userinfo or parsed.scheme not in ("http", "https", "s3"):
        return None
    return ("s3://" if parsed.scheme == "s3" else "") + parsed.netloc.decode().lower()


def shown_url(url: str) -> str:
    """A URL as a message may show it: without its query, which may be a signature, or a user and password."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:200]


def require_allowed(url: str, hosts: Collection[str]) -> None:
    if (host := host_of(url)) is None:
        raise PictureError(
            f"The picture {shown_url(url)} cannot be fetched. Give an http, https or s3 URL with no password in it."
        )
    if host not in hosts:
        raise PictureError(
            f"The picture {shown_url(url)} is not fetched, since its host is not allowed. Add {host} to "
            "`pictures.allowed_hosts` in modelyard.yaml, or give the picture itself."
        )


def fetch_picture(url: str, hosts: Collection[str]) -> bytes:
    """The file at a URL. Raises PictureError if it is refused or missing, and TransientError if a retry may help."""
    require_allowed(url, hosts)
    name = f"The picture {shown_url(url)}"
    try:
        return _from_s3(url, name) if httpx.URL(url).scheme == "s3" else _from_web(url, name)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        failure = TransientError(f"{name} could not be fetched ({type(error).__name__}).")
    # Raised out here so that it has no __context__, in which a traceback would show a signed URL.
    raise failure


def _from_web(url: str, name: str) -> bytes:
    deadline, host = time.monotonic() + TIMEOUT_SECONDS, host_of(url)
    # A compressed body could unpack to any size, and a picture gains nothing from one.
    options = {"Accept-Encoding": "identity"}
    with httpx.Client(headers=options, timeout=TIMEOUT_SECONDS, trust_env=url.startswith("https")) as client:
        for _ in range(_MAX_REDIRECTS):
            with client.stream("GET", url) as response:
                if response.next_request is None:
                    return _body(response, name, deadline)
                if host_of(url := str(response.next_request.url)) != host:
                    raise PictureError(f"{name} redirects to another host. Give the URL that it leads to.")
    raise PictureError(f"{name} redirects too many times. Give the URL that it leads to.")


def _body(response: httpx.Response, name: str, deadline: float) -> bytes:
    if response.status_code in (408, 429) or response.is_server_error:
        raise TransientError(f"{name} could not be fetched just now (HTTP {response.status_code}).")
    if not response.is_success:
        raise PictureError(f"{name} could not be fetched (HTTP {response.status_code}). Check the URL.")
    if (stated := response.headers.get("content-length", "")).isdecimal():
        check_file_size(int(stated), name)
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        check_file_size(len(body), name)
        if time.monotonic() > deadline:
            raise TransientError(f"{name} did not arrive within {TIMEOUT_SECONDS} s.")
    return bytes(body)


def _from_s3(url: str, name: str) -> bytes:
    from modelyard.store.sources.s3 import S3

    try:
        revision, files = (remote := S3(url)).list_files()
        if not remote.selector:
            raise PictureError("It is a folder.")
        check_file_size((file := files[remote.selector]).size or 0, "It")
        with tempfile.TemporaryDirectory(prefix="modelyard-") as folder:
            pinned = PinnedSource(address=url, revision=revision, files={"picture": file})
            fetch_files(remote, pinned, Path(folder), SILENT, links=False)
            return Path(folder, "picture").read_bytes()
    except InputError as error:
        raise PictureError(f"{name} could not be fetched. {error}") from None
