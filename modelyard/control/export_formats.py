"""The export formats. They are kept apart from `export` so that the command line can list them and start quickly."""

from typing import Literal

ExportFormat = Literal["merged", "adapter", "gguf", "ollama", "onnx"]
