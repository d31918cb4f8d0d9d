"""The fields of a spec that say where the data is and how to read it, and the summaries of what was read."""

import io
import re
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from modelyard.chat.config import Digests, PromptPart, name_parts
from modelyard.core.schema import Section
from modelyard.datasets.rows import Kind

Layout = Literal[
    "alpaca",
    "sharegpt",
    "openai",
    "prompt_completion",
    "question_answer",
    "classification",
    "text",
    "chosen_rejected",
    "ranked",
    "comparison",
    "labelled",
    "message_tree",
]
_Name = Annotated[str, Field(min_length=1)]
_WORTH_OMITTING = 200  # characters
_SYNONYMS = {
    "instruction": "prompt",
    "question": "prompt",
    "output": "completion",
    "response": "completion",
    "answer": "completion",
    "conversations": "messages",
    "image": "images",
}


class Columns(Section):
    """Which column of the file holds what. Those left out are found by their usual names.

    A dotted path reaches a nested key or an item of a list, as in `inputs.question` or `answers.0`.
    """

    messages: _Name | None = None
    """A whole conversation, as OpenAI or ShareGPT turns."""
    system: _Name | None = None
    """The system prompt."""
    history: _Name | None = None
    """Earlier turns, as pairs of question and answer, or as messages."""
    prompt: _Name | None = None
    """What the user says. `instruction` and `question` mean the same."""
    input: _Name | None = None
    """Text that follows the prompt after a blank line, as in Alpaca."""
    completion: _Name | None = None
    """The reply, or a list of them with the best first. `output`, `response` and `answer` mean the same."""
    text: _Name | None = None
    """Plain text, all of which is trained on. If `label` is also given, it is the text to classify."""
    chosen: _Name | None = None
    """The better reply."""
    rejected: _Name | None = None
    """The worse reply."""
    scores: _Name | None = None
    """A number for each of a list of replies; higher is better."""
    reply_a: _Name | None = None
    """The first of two replies."""
    reply_b: _Name | None = None
    """The second of two replies."""
    winner: _Name | None = None
    """Which of the two replies is better."""
    label: _Name | None = None
    """Whether the reply is good or bad. In a row with no reply, it is the class of the text."""
    tools: _Name | None = None
    """The functions that the model may call."""
    images: _Name | None = None
    """A picture, or a list of them: a path, a URL or the file itself. `image` means the same."""

    @model_validator(mode="before")
    @classmethod
    def _accept_synonyms(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        renamed = {_SYNONYMS.get(field, field): column for field, column in data.items()}
        if len(renamed) < len(data):
            raise ValueError("two of these mean the same. Name one prompt, one completion, one conversation.")
        return renamed


class DatasetConfig(Section):
    dataset: _Name | Annotated[list[_Name], Field(min_length=1)] | None = None
    """A file, a folder, an `s3://`, `hf://` or `modelscope://` address, or a list of these."""
    layout: Literal["auto", Layout] = "auto"
    """How a record is arranged. `auto` detects it from the columns of each file."""
    columns: Columns = Field(default_factory=Columns)
    """Which column holds what, if the columns do not have the usual names."""
    encoding: _Name | None = "auto"
    """The text encoding, such as `cp1252`; a byte-order mark overrides it. `auto` reads UTF-8 and UTF-16, and
    refuses anything else. `null` accepts a guess, which may garble the text."""
    held_out: float = Field(default=0.1, ge=0, le=0.5)
    """The share of rows kept out of training, to measure it."""
    max_held_out_rows: int = Field(default=500, ge=1, le=1_000_000)
    """The most rows to hold out, however large the dataset."""
    split_seed: int = Field(default=0, ge=0, lt=2**32)
    """The seed for choosing the held-out rows."""
    skip_bad_rows: bool = False
    """Count bad rows and keep them in a rejects file, instead of stopping."""

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if encoding in ("auto", None) else encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding. Try utf-8, cp1252 or gb18030.") from None
        return encoding


class PictureSettings(Section):
    allowed_hosts: list[str] = Field(default_factory=list)
    """The hosts from which a row's or a request's picture may be fetched, such as `cdn.example.com`, or
    `files.internal:8080` if the port is not the usual one. `s3://bucket` allows a bucket, for rows only."""

    @field_validator("allowed_hosts")
    @classmethod
    def _are_hosts(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            if not re.fullmatch(r"(s3://)?[\w.-]+|([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?", host):
                raise ValueError(f"{host!r} is not a host. Write only its name, as in cdn.example.com.")
        return [host.lower() for host in hosts]


class SharedPrompt(Section):
    """The system prompt and the tools that every row has, which `omit` can leave out."""

    digests: Digests = Field(default_factory=dict)
    characters: dict[PromptPart, int] = Field(default_factory=dict)
    """The length of each shared part."""
    row_characters: int = 0
    """The mean length of a row, with those parts."""

    def advice(self) -> str | None:
        """What `omit` would save, if that is worth a mention."""
        saved, parts = sum(self.characters.values()), list(self.characters)
        if saved < _WORTH_OMITTING:
            return None
        return (
            f"Every row repeats {name_parts(parts)}: {saved:,} of its {self.row_characters:,} characters "
            f"({saved / self.row_characters:.0%}). `omit: [{', '.join(parts)}]` saves that in training and on "
            "every request."
        )


class DatasetSummary(Section):
    kind: Kind
    layout: str
    rows: int
    """Records in the files, good and bad. Ranked replies give several training rows each."""
    train_rows: int
    held_out_rows: int
    rejected: int
    duplicates: int
    """Rows that repeat an earlier one exactly. They are kept, on the same side of the split."""
    leaks: int
    """Held-out rows whose prompt is also a training row's, ignoring case and spacing. The split allows none."""
    reasoning_rows: int = 0
    """Rows in which a trained turn has reasoning."""
    exact_share: float = 0
    """The share of rows that teach a label, JSON or a tool call. Sampling can only make such a reply worse."""
    shared: SharedPrompt = Field(default_factory=SharedPrompt)
    labels: int | None = None
    """How many different replies there are, if they are a closed set."""
    pictures: int = 0
    """How many different pictures the rows have."""
    preview: list[dict[str, str]]
    """The first training rows as a table: column name to shortened text."""
    files: list[str]
    notes: list[str]


class LengthSummary(Section):
    rows: int
    """Training rows in all."""
    measured_rows: int
    """The rows that the figures below describe: all of them, or a seeded sample."""
    max_length: int
    mean: float
    percentiles: dict[str, int]
    """`p50`, `p90`, `p95`, `p99` and `max`."""
    longest_example: int | None = None
    """The length that memory is planned for. It includes the largest rows, even if the sample missed them."""
    truncated_rows: int
    truncated_share: float
    """The share of rows that are longer than `max_length`."""
    lost_token_share: float
    """The share of tokens that lie beyond `max_length`."""
