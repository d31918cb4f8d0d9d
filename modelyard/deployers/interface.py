"""What every place that runs endpoints offers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from modelyard.reporting import Reporter

if TYPE_CHECKING:
    from modelyard.serving.bundle import Bundle

Role = Literal["live", "profile", "baseline"]


@dataclass(frozen=True)
class Label:
    """Names one endpoint within a home. All roles but `live` are throwaway copies."""

    submission: str
    attempt: int
    role: Role = "live"

    def __str__(self) -> str:
        return f"{self.submission}.{self.attempt}.{self.role}"


class Deployer(Protocol):
    def start(self, label: Label, bundle: "Bundle", ready_seconds: float, reporter: Reporter) -> str:
        """Its URL, once this very bundle answers. Reuses it if it runs; leaves nothing running if it fails."""

    def probe(self, label: Label) -> str | None:
        """Its URL, if it answers as this very version."""

    def is_running(self, label: Label) -> bool:
        """Whether or not it answers."""

    def stop(self, label: Label) -> None:
        """Drain and remove it. Removing what is gone succeeds."""

    def list(self) -> list[Label]:
        """All of this home's, running or not."""
