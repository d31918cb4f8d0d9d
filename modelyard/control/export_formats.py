"""What can be exported."""

from typing import Literal

ExportFormat = Literal["merged", "adapter", "gguf", "ollama"]
