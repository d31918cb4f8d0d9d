"""Models and datasets on the Hugging Face Hub, through its ordinary cache."""

import re
from functools import partial
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from modelyard.core.errors import InputError, ModelyardError, NotFoundError, TransientError
from modelyard.store.sources.remote import (
    TIMEOUT_SECONDS,
    Advance,
    Destination,
    Remote,
    RemoteFile,
    interruption,
    redact_logs,
)


class Hub(Remote):
    access_fix = "If it is private, set HF_TOKEN or run `hf auth login` with a token that may read it."

    def __init__(
        self,
        address: str,
        kind: Literal["model", "dataset"],
        repository: str,
        revision: str | None,
        selector: str,
    ) -> None:
        self.address, self.selector = address, selector
        self._kind, self._repository, self._revision = kind, repository, revision
        redact_logs("huggingface_hub", "httpx", "httpx2")

    def listing(self) -> tuple[str, dict[str, RemoteFile]]:
        try:
            return self.guarded(self._ask_hub, self.address)
        except TransientError as outage:
            # Only a model falls back to the cache, since there is no way to tell whether a cached dataset is
            # complete.
            snapshot = self._cached_snapshot() if self._kind == "model" else None
            if snapshot is None:
                raise
            self.outage = outage
        paths = (path for path in snapshot.rglob("*") if path.is_file())
        return snapshot.name, {path.relative_to(snapshot).as_posix(): RemoteFile() for path in paths}

    def download(self, name: str, file: RemoteFile, revision: str, target: Path, advance: Advance) -> None:
        fetch = partial(
            hf_hub_download,
            self._repository,
            name,
            repo_type=self._kind,
            revision=revision,
            tqdm_class=_bar_for(advance),
        )
        cached = self.guarded(fetch, f"{name} of {self.address}", _hub_cache())
        # The cache names a blob by its checksum. Linking to the blob lets us verify a file whose listing has
        # none.
        pointer = Path(cached)
        target.symlink_to(pointer.parent / pointer.readlink() if pointer.is_symlink() else pointer)

    def read_start(self, name: str, file: RemoteFile, revision: str, count: int) -> tuple[int, bytes]:
        url = hf_hub_url(self._repository, name, repo_type=self._kind, revision=revision)
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        start = bytearray()
        with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
            hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                start += chunk
                if len(start) >= count:  # a mirror may ignore the range
                    break
        size = response.headers.get("Content-Range") or response.headers.get("Content-Length", "")
        return file.size or int(size.rpartition("/")[2]), bytes(start[:count])

    def discard(self, target: Path) -> None:
        target.resolve().unlink(missing_ok=True)
        target.unlink()

    def explain(self, error: Exception, subject: str) -> ModelyardError | None:
        if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
            return self.explain(error.__cause__, subject) or interruption(error.__cause__, subject)
        if isinstance(error, errors.GatedRepoError):
            return InputError(f"{subject} is gated. Accept its terms on its Hub page. {self.access_fix}")
        if isinstance(error, errors.RevisionNotFoundError):
            return NotFoundError(f"{subject}: no such revision. Name a branch, tag or commit after the '@'.")
        if isinstance(error, errors.RepositoryNotFoundError):  # without a token the Hub says 401 for this
            return NotFoundError(f"{self.address} is not on the Hub. Check the spelling. {self.access_fix}")
        if isinstance(error, errors.HfHubHTTPError):
            return self.refusal(error.response.status_code, subject)
        if isinstance(error, errors.HFValidationError):
            return InputError(f"{self.address} is not a Hub id. Write it as owner/name.")
        if isinstance(error, errors.OfflineModeIsEnabled):
            return TransientError(f"{subject} is not in the cache, and HF_HUB_OFFLINE is set. Unset it.")
        return None

    def _ask_hub(self) -> tuple[str, dict[str, RemoteFile]]:
        ask = HfApi().model_info if self._kind == "model" else HfApi().dataset_info
        info = ask(self._repository, revision=self._revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
        if not re.fullmatch("[0-9a-f]{40}", commit := info.sha or ""):
            raise TransientError(f"The Hub named no commit for {self.address}. Check HF_ENDPOINT.")
        # Pinning offline needs the branch's commit in the cache, and a download by commit does not record it.
        HfApi().resolve_revision(self._repository, repo_type=self._kind, revision=self._revision)
        return commit, {
            file.rfilename: RemoteFile(size=file.size, sha256=file.lfs.sha256)
            if file.lfs
            else RemoteFile(size=file.size, git_sha1=file.blob_id)
            for file in info.siblings or []
        }

    def _cached_snapshot(self) -> Path | None:
        try:
            # With no file asked for, this finds the folder even if the cache has only part of the repository.
            found = snapshot_download(
                self._repository, revision=self._revision, allow_patterns=[], local_files_only=True
            )
        except errors.LocalEntryNotFoundError:
            return None
        return Path(found)


def _hub_cache() -> Destination:
    move = "or set HF_HUB_CACHE to another folder"
    return Destination(
        Path(constants.HF_HUB_CACHE).expanduser(),
        disk_full_fix=f"Make room there with `hf cache ls` and `hf cache rm`, {move}",
        rights_fix=f"Give this user the right to write there, {move}",
    )


def _bar_for(advance: Advance) -> Any:
    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            total, initial = options.get("total"), options.get("initial", 0)
            super().__init__(total=total, initial=initial, disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: float = 1) -> None:
            self.n += n
            advance(int(self.n), self.total)

        def update_transfer(self, n: float) -> None:
            """Defining this method stops Xet downloads from opening a second progress bar."""

        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
            pass

    return Bar
