"""Datasets on ModelScope, fetched through the two HTTP routes that ModelScope's own client uses."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from modelyard.core.errors import ModelyardError
from modelyard.store.sources.remote import (
    CHUNK_BYTES,
    TIMEOUT_SECONDS,
    Advance,
    Remote,
    RemoteFile,
    redact_logs,
)

_PAGE_SIZE = 200


class ModelScope(Remote):
    access_fix = "If it is private, set MODELSCOPE_API_TOKEN to a token that may read it."

    def __init__(self, address: str, repository: str, revision: str | None, selector: str) -> None:
        self.address, self.selector = address, selector
        self._revision = revision or "master"
        endpoint = os.environ.get("MODELSCOPE_ENDPOINT", "https://modelscope.cn").rstrip("/")
        self._url = httpx.URL(f"{endpoint}/api/v1/datasets/{repository}/repo")
        redact_logs("httpx")

    def listing(self) -> tuple[str, dict[str, RemoteFile]]:
        files = {
            entry["Path"]: RemoteFile(
                size=entry.get("Size"),
                sha256=entry.get("Sha256") or None,
                version=entry.get("Revision") or None,
            )
            for entry in self._entries()
            if entry.get("Type") != "tree"
        }
        content = sorted((name, file.sha256, file.version, file.size) for name, file in files.items())
        return hashlib.sha256(json.dumps(content).encode()).hexdigest(), files

    def download(self, name: str, file: RemoteFile, revision: str, target: Path, advance: Advance) -> None:
        query = {"Revision": self._revision, "FilePath": name}
        with self._client() as client, client.stream("GET", self._url, params=query) as response:
            response.raise_for_status()
            with target.open("wb") as output:
                for chunk in response.iter_bytes(CHUNK_BYTES):
                    output.write(chunk)
                    advance(output.tell(), file.size)

    def explain(self, error: Exception, subject: str) -> ModelyardError | None:
        if isinstance(error, httpx.HTTPStatusError):
            return self.refusal(error.response.status_code, subject)
        return None

    def _entries(self) -> Iterator[dict[str, Any]]:
        query = {"Revision": self._revision, "Recursive": "True", "PageSize": str(_PAGE_SIZE)}
        previous = None
        with self._client() as client:
            for page in itertools.count(1):
                response = client.get(f"{self._url}/tree", params=query | {"PageNumber": str(page)})
                entries = (response.raise_for_status().json().get("Data") or {}).get("Files") or []
                yield from entries
                if len(entries) < _PAGE_SIZE or entries == previous:
                    return
                previous = entries

    def _client(self) -> httpx.Client:
        client = httpx.Client(follow_redirects=True, timeout=TIMEOUT_SECONDS)
        if token := os.environ.get("MODELSCOPE_API_TOKEN"):
            client.headers["Authorization"] = f"Bearer {token}"
            # Tied to the host, so that a redirect to a file server does not carry it along.
            client.cookies.set("m_session_id", token, domain=self._url.host)
        return client
