"""Lists the rows of a dataset whose replies are likeliest to be wrong, and finds them again for their corrections.

A list is stored as an artifact. That makes asking again quick, and lets `correct` check a person's answer against its
row and the dataset's other replies, given only the row's id.
"""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelyard.chat.classifier import DEFAULT_ENCODER
from modelyard.control.cleanup import SUSPECTS_HOLDER
from modelyard.core.errors import NotFoundError
from modelyard.core.formats import Stored
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Section
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.reading import DatasetReader, Rejected
from modelyard.evaluation.classifiers.loading import model_folder
from modelyard.evaluation.reports import Suspect
from modelyard.evaluation.training_rows import Example, UsualReplies, examples_in, find_doubts
from modelyard.installation.snapshots import (
    CORRECTED_ROWS,
    intact,
    row_corrections,
    scratch_space,
    snapshot_key,
)
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.request_log import Exchange
from modelyard.stages.adapter import dataset_files
from modelyard.stages.step import Step
from modelyard.store.manifest import artifact_key

if TYPE_CHECKING:
    from torch import Tensor

_LIST_FILE = "suspects.json"


class ListedRow(Section):
    suspect: Suspect
    request: dict[str, Any]
    reply: dict[str, Any]

    def as_exchange(self) -> Exchange:
        """The row in the form of a logged request, which is how its correction is checked and stored."""
        names = self.suspect.id, CORRECTED_ROWS, CORRECTED_ROWS
        return Exchange(*names, self.request, self.reply, finished=True, seconds=0, at=time.time())


class SuspectList(Stored):
    rows: list[ListedRow]
    usual: UsualReplies


def find_suspects(
    yard: Yard,
    files: Mapping[str, Path],
    config: DatasetConfig,
    encoder: str | None = None,
    reporter: Reporter = SILENT,
) -> list[Suspect]:
    """The suspect rows of these files, the likeliest to be wrong first. Rows that were corrected are not listed."""
    reading = config.model_dump(include={"layout", "columns", "encoding"})
    encoder, corrections = encoder or DEFAULT_ENCODER, row_corrections(yard)
    key = artifact_key(
        SUSPECTS_HOLDER,
        "1",
        files=snapshot_key(files),
        reading=reading,
        encoder=encoder,
        corrections=corrections,
    )

    def embed(texts: list[str]) -> "Tensor":
        from modelyard.checkpoints.encoders import embed_texts

        trust = yard.settings.trust
        return embed_texts(model_folder(encoder, trust, reporter, yard.home), texts, trust, reporter)

    def build() -> SuspectList:
        found = list(_examples(files, config, reporter))
        # A corrected row still takes part, with its right reply, in judging the others.
        examples = [
            Example(each.prompt, corrections.get(each.id, each.reply), each.tools) for *_, each in found
        ]
        doubts, usual = find_doubts(examples, embed, reporter)
        rows = []
        for doubt in doubts:
            file, row, each = found[doubt.index]
            if each.id not in corrections:
                place = {"id": each.id, "file": file, "row": row, "text": each.text, "label": each.label}
                suspect = Suspect.model_validate(place | {"likelier": doubt.likelier, "doubt": doubt.doubt})
                request = {"messages": each.prompt, **({"tools": each.tools} if each.tools else {})}
                rows.append(ListedRow(suspect=suspect, request=request, reply=dict(each.reply)))
        return SuspectList(rows=rows, usual=usual)

    with yard.leases.hold(key), scratch_space(yard) as scratch:
        yard.holds.add(key, scratch.holder)
        if not (manifest := intact(yard, key)):
            build().write((folder := scratch.new_folder()) / _LIST_FILE)
            manifest = yard.store.publish(key, folder, {})
        yard.holds.add(key, SUSPECTS_HOLDER)
        return [each.suspect for each in SuspectList.read(yard.store.open(manifest) / _LIST_FILE).rows]


def suspects_of(yard: Yard, id: str) -> list[Suspect]:
    """The suspect rows of the data that a submission was given."""
    step = Step(yard, yard.submissions.get(id), SILENT)
    if not spec_of(step.submission).datasets:
        raise NotFoundError(f"{id} has no dataset, so it has no suspect rows.")
    with scratch_space(yard) as scratch:
        return find_suspects(yard, dataset_files(step, step.weights_spec, scratch.folder), step.weights_spec)


def listed_rows(yard: Yard) -> dict[str, tuple[ListedRow, UsualReplies]]:
    """Every row that a stored list has, by its id, with what is usual in the latest dataset that had it."""
    keys = {hold.key for hold in yard.holds.each() if hold.holder == SUSPECTS_HOLDER}
    manifests = sorted(filter(None, map(yard.store.find, keys)), key=lambda each: each.created_at)
    lists = (SuspectList.read(yard.store.open(each) / _LIST_FILE) for each in manifests)
    return {row.suspect.id: (row, each.usual) for each in lists for row in each.rows}


def _examples(
    files: Mapping[str, Path], config: DatasetConfig, reporter: Reporter
) -> Iterator[tuple[str, int, Example]]:
    """Each example, with its file and its row's number there."""
    for name, path in files.items():
        bad_rows = 0
        for number, outcome in enumerate(DatasetReader({name: path}, config), start=1):
            if isinstance(outcome, Rejected):
                bad_rows += 1
            else:
                yield from ((name, number, each) for row in outcome for each in examples_in(row))
        if bad_rows:
            reporter.warn(
                f"{name}: {bad_rows:,} bad rows are left out. `modelyard dataset check` lists them."
            )
