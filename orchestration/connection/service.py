"""What commands work on: the operations, and besides them what needs files, a launcher or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelyard.control.operations import Json, Operations
from modelyard.core.documents import Document
from modelyard.core.reporting import Reporter
from modelyard.registry.records import Until
from modelyard.serving.client import Model


class Service(Operations, ABC):
    place: str
    """The home's folder or the gateway's URL, for messages."""

    @abstractmethod
    def submit(
        self, document: Document, folder: Path, overrides: Mapping[str, Any], until: Until, wait: bool
    ) -> list[str]:
        """Submit a spec whose paths are relative to `folder`, start the work, and return the ids."""

    @abstractmethod
    def reopen(self, action: str, id: str, reason: str, wait: bool) -> None:
        """Retry or redeploy, and start the work."""

    @abstractmethod
    def interrupt(self, ids: list[str]) -> None:
        """Cancel what the user has stopped waiting for."""

    @abstractmethod
    def upload(self, file: Path) -> str:
        """Store a dataset, and return its address."""

    @abstractmethod
    def chat_target(self, name: str) -> Model:
        """Where to send a chat for a submission, an alias or an arena."""

    @abstractmethod
    def evaluate_again(self, id: str) -> None:
        """Return once the new evaluation is in, or has failed."""

    @abstractmethod
    def measure(self, model: str, prompts: Path | None, against: str | None, reporter: Reporter) -> Json:
        """Evaluate a model on a file, or against another, with no new version."""

    @abstractmethod
    def close(self) -> None:
        """Free the connections."""
