"""Where everything lives on disk."""

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelyard.core.errors import InputError

HOME_VARIABLE = "MODELYARD_HOME"


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def default(cls) -> "Home":
        return cls.at(os.environ.get(HOME_VARIABLE) or "~/.modelyard")

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "Home":
        if url := re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(path)):  # a Path has lost the second slash
            raise InputError(
                f"The home ({HOME_VARIABLE}) must be a folder on this machine, not a {url[0]}/ address. "
                "To keep its contents on servers, set store.url and registry.url in its modelyard.yaml."
            )
        return cls(Path(path).expanduser().resolve())

    @property
    def settings_file(self) -> Path:
        return self.root / "modelyard.yaml"

    def folder(self, *names: str) -> Path:
        """A folder in the home, created if it is missing. It is private even if others may enter the home."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.root.joinpath(*names)
        path.mkdir(parents=True, exist_ok=True)
        if names:
            make_private(self.root / names[0])
        return path


def make_private(path: Path) -> None:
    """Remove other users' access to a file or folder.

    A group that may write to it keeps its access, since the owner must have shared it on purpose.
    """
    with suppress(OSError):  # it may be missing, another user's, or on a disk that has no modes
        mode = stat.S_IMODE(path.stat().st_mode)
        if closed := mode & (stat.S_IRWXO if mode & stat.S_IWGRP else stat.S_IRWXO | stat.S_IRWXG):
            path.chmod(mode ^ closed)


def shared_folder(name: str) -> Path:
    """A folder for locks on resources that all of this user's homes share, such as GPUs and ports."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "modelyard", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
