"""How a model sees: the size to which a picture is scaled, and the tokens that stand for it in a prompt.

A picture is scaled here, to a size that the model's own processor leaves as it is. So its tokens can be counted from
its header without importing torch, and every engine is given the same pixels that training was.
"""

import json
import math
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from modelyard.chat.pictures import open_picture
from modelyard.core.errors import InputError
from modelyard.core.schema import Section

if TYPE_CHECKING:
    from PIL.Image import Image

DEFAULT_RESOLUTION = 1024
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

SEEING_MODELS = "a model that sees, such as SmolVLM, Qwen3-VL, Qwen3.5 or Gemma 3 from 4B up"

_BICUBIC = 3
_MOST_ASPECT_RATIO = 200  # Qwen's processor refuses anything narrower


class CannotSeeError(InputError):
    """A picture was shown to a model that reads only text."""


class Sight(Section):
    """One model's way with pictures, at one resolution. It is saved with an adapter and with a checkpoint."""

    token: ClassVar[str]
    """The token whose embedding is replaced by one of the vision tower's vectors."""
    placeholder: ClassVar[str]
    """The token that a chat template writes once for each picture."""
    plain_text: ClassVar[str]
    """What is written for a picture under a template that knows nothing of pictures."""

    family: str
    """The `model_type` in the model's config.json."""
    token_id: int
    resolution: int
    processor: dict[str, Any]
    """The settings of the model's own image processor, as its publisher gave them."""

    @classmethod
    def _details(cls, config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
        """The values of a subclass's own fields."""
        return {}

    @abstractmethod
    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """The width and height to which a picture of this size is scaled."""

    @abstractmethod
    def text_for(self, width: int, height: int) -> str:
        """What replaces the placeholder for a picture of this size."""

    @property
    def processor_settings(self) -> dict[str, Any]:
        """The settings of the model's image processor at this resolution."""
        return self.processor

    @property
    def _outer_settings(self) -> dict[str, Any]:
        """The settings of the processor that joins the image processor to the tokenizer."""
        return {}

    def at(self, resolution: int) -> Self:
        return self.model_copy(update={"resolution": resolution})

    def tokens(self, width: int, height: int) -> int:
        """How many vectors the tower gives for a picture of this size. A few tokens around them are not counted."""
        return self.text_for(width, height).count(self.token)

    def prepare(self, data: bytes, name: str = "The picture") -> "Image":
        """A picture's file as the model is shown it. Training, the gate and serving all come here."""
        picture = open_picture(data, name)
        return picture.resize(self.size_for(*picture.size), self.processor.get("resample", _BICUBIC))

    def save_processor(self, folder: Path) -> None:
        """Writes the files from which other programs, such as vLLM, load a processor at this resolution."""
        named = {key: self.processor[key] for key in ("processor_class",) if key in self.processor}
        for name, settings in zip(
            PROCESSOR_FILES, (self.processor_settings, named | self._outer_settings), strict=True
        ):
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")


class Tiles(Sight):
    """SmolVLM scales the longest side to the resolution, and sees square tiles and then the whole picture."""

    token: ClassVar = "<image>"
    placeholder: ClassVar = "<image>"
    plain_text: ClassVar = "<image>"

    kind: Literal["tiles"] = "tiles"
    tile: int
    tile_tokens: int

    @classmethod
    def _details(cls, config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
        tile, patch = (
            processor["max_image_size"]["longest_edge"],
            config["vision_config"].get("patch_size", 32),
        )
        return {"tile": tile, "tile_tokens": (tile // patch // config.get("scale_factor", 2)) ** 2}

    @property
    def _longest_side(self) -> int:
        most = self.processor.get("size", {}).get("longest_edge", 4 * self.tile)
        return math.ceil(min(self.resolution, most) / self.tile) * self.tile

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        def scaled(side: int) -> int:
            return math.ceil(max(1, side * self._longest_side // max(width, height)) / self.tile) * self.tile

        return scaled(width), scaled(height)

    def text_for(self, width: int, height: int) -> str:
        columns, rows = (side // self.tile for side in self.size_for(width, height))
        border, vectors = "<fake_token_around_image>", self.token * self.tile_tokens
        whole = f"{border}<global-img>{vectors}{border}"
        if rows == columns == 1:
            return whole
        lines = (
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{vectors}" for column in range(columns))
            for row in range(rows)
        )
        return "\n".join([*lines, "", whole])

    @property
    def processor_settings(self) -> dict[str, Any]:
        return self.processor | {"do_image_splitting": True, "size": {"longest_edge": self._longest_side}}

    @property
    def _outer_settings(self) -> dict[str, Any]:
        return {"image_seq_len": self.tile_tokens}


class Patches(Sight):
    """Qwen keeps a picture's shape, in at most the area of a square whose side is the resolution."""

    token: ClassVar = "<|image_pad|>"
    placeholder: ClassVar = "<|image_pad|>"
    plain_text: ClassVar = "<|vision_start|><|image_pad|><|vision_end|>"

    kind: Literal["patches"] = "patches"
    cell: int
    """The side of the square of pixels that becomes one token."""

    @classmethod
    def _details(cls, config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
        return {"cell": processor.get("patch_size", 14) * processor.get("merge_size", 2)}

    @property
    def _cell_limits(self) -> tuple[int, int]:
        size = self.processor.get("size") or {}
        least = self.processor.get("min_pixels") or size.get("shortest_edge") or 0
        most = min(self.resolution**2, self.processor.get("max_pixels") or size.get("longest_edge") or 2**30)
        return min(least, most) // self.cell**2, max(1, most // self.cell**2)

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        least, most = self._cell_limits
        sides = [max(1, round(side / self.cell)) for side in (width, height)]
        if math.prod(sides) < least:
            sides = [math.ceil(side * math.sqrt(least / (width * height))) for side in (width, height)]
        if math.prod(sides) > most:
            sides = [max(1, int(side * math.sqrt(most / (width * height)))) for side in (width, height)]
        longest = min(most // min(sides), _MOST_ASPECT_RATIO * min(sides))
        return min(sides[0], longest) * self.cell, min(sides[1], longest) * self.cell

    def text_for(self, width: int, height: int) -> str:
        return self.token * (math.prod(self.size_for(width, height)) // self.cell**2)

    @property
    def processor_settings(self) -> dict[str, Any]:
        kept = {
            key: value for key, value in self.processor.items() if key not in ("min_pixels", "max_pixels")
        }
        # A small picture has already been enlarged, so the processor is given no least area.
        area = self.cell**2
        return kept | {"size": {"shortest_edge": area, "longest_edge": self._cell_limits[1] * area}}


class Square(Sight):
    """Gemma 3 sees every picture as a square of one size, whatever the resolution."""

    token: ClassVar = "<image_soft_token>"
    placeholder: ClassVar = "<start_of_image>"
    plain_text: ClassVar = "<start_of_image>"

    kind: Literal["square"] = "square"
    side: int
    picture_tokens: int

    @classmethod
    def _details(cls, config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
        return {"side": processor["size"]["width"], "picture_tokens": config.get("mm_tokens_per_image", 256)}

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        return self.side, self.side

    def text_for(self, width: int, height: int) -> str:
        return f"\n\n{self.placeholder}{self.token * self.picture_tokens}<end_of_image>\n\n"

    @property
    def processor_settings(self) -> dict[str, Any]:
        return self.processor | {"do_pan_and_scan": False}

    @property
    def _outer_settings(self) -> dict[str, Any]:
        return {"image_seq_length": self.picture_tokens}


AnySight = Annotated[Tiles | Patches | Square, Field(discriminator="kind")]

SEEING_FAMILIES: dict[str, type[Tiles | Patches | Square]] = {
    "idefics3": Tiles,
    "smolvlm": Tiles,
    "qwen3_vl": Patches,
    "qwen3_vl_moe": Patches,
    "qwen3_5": Patches,
    "qwen3_5_moe": Patches,
    "gemma3": Square,
}


def published_sight(
    config: dict[str, Any], processor: dict[str, Any], token_ids: dict[str, int]
) -> AnySight | None:
    """How a model sees, given its config.json and its image processor's settings. None if it does not."""
    kind = SEEING_FAMILIES.get(config.get("model_type", ""))
    if not (kind and processor and "vision_config" in config and kind.token in token_ids):
        return None
    try:
        return kind(
            family=config["model_type"],
            token_id=token_ids[kind.token],
            resolution=DEFAULT_RESOLUTION,
            processor=processor,
            **kind._details(config, processor),
        )
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
