"""Pins what a new submission will read, and refuses what is plainly wrong before any work starts."""

from pathlib import Path
from typing import Any

from modelyard.checkpoints.inspection import inspect_model
from modelyard.control.uploads import upload_key, uploaded_files
from modelyard.core.errors import InputError
from modelyard.datasets.check import CheckReport, check_files
from modelyard.datasets.config import DatasetConfig
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import read_prompts
from modelyard.installation import snapshots
from modelyard.installation.addresses import (
    ADAPTER,
    REQUESTS,
    UPLOAD,
    VOTES,
    Content,
    addresses_in,
    as_list,
    is_local,
)
from modelyard.installation.scratch import Scratch
from modelyard.installation.spec import RewardTraining, Spec
from modelyard.installation.yard import Yard
from modelyard.training.config import check_method

_PRECHECKED_ROWS = 5000


class Sourcing:
    """Snapshots a spec's local inputs. The run pins remote ones, so submitting never waits for the network."""

    def __init__(self, yard: Yard, scratch: Scratch) -> None:
        self._yard = yard
        self._scratch = scratch
        self._found: dict[str, dict[str, Any] | None] = {}  # a sweep asks for the same ones many times
        self._reports: dict[str, CheckReport] = {}

    def gather(self, spec: Spec, inherited: dict[str, Any]) -> dict[str, Any]:
        inherited = {
            address: source
            for address, source in inherited.items()
            if not snapshots.is_spoiled(self._yard, address, source)
        }
        for config in (spec, spec.reward_model):
            if isinstance(config, Spec | RewardTraining):
                self._precheck_data(config, skip=set(inherited))
        _precheck_prompts(self._yard, spec, skip=set(inherited))
        wanted = [(address, content) for _, content, address in addresses_in(spec.model_dump())]
        if spec.training.continue_from:
            wanted.append((ADAPTER + spec.training.continue_from, "model"))
        sources = {}
        for address, content in wanted:
            if address not in inherited and address not in self._found:
                self._found[address] = self._find(address, content)
            if source := inherited.get(address) or self._found[address]:
                sources[address] = source
        return sources

    def _find(self, address: str, content: Content) -> dict[str, Any] | None:
        if is_local(address):
            path = Path(address)
            files = snapshots.data_files_at(path) if content == "data" else self._model_files(path)
            return {"key": snapshots.snapshot(self._yard, self._scratch, files).key}
        if address.startswith(UPLOAD):
            return {"key": upload_key(self._yard, address)}
        if address.startswith(VOTES):
            source = snapshots.keep_preferences(self._yard, address.removeprefix(VOTES))
            if source["key"] is None:
                raise InputError(
                    f"{address} has no decisive votes with their text yet. Check the arena's name."
                )
            self._yard.holds.add(source["key"], self._scratch.holder)  # the next snapshot releases this one
            return source
        if address.startswith(REQUESTS):
            return snapshots.snapshot_requests(self._yard, self._scratch, address.removeprefix(REQUESTS))
        if address.startswith(ADAPTER):
            return self._adapter_of(address.removeprefix(ADAPTER))
        return None

    def _model_files(self, path: Path) -> dict[str, Path]:
        files = snapshots.model_files_at(self._yard, path)
        if "config.json" in files and "adapter_config.json" not in files:
            inspect_model(path, self._yard.settings.trust)  # here its errors can name the user's own files
        return files

    def _adapter_of(self, id: str) -> dict[str, Any] | None:
        parent, stages = self._yard.submissions.get(id), self._yard.journal.stages(id)
        if not parent.document["base_model"]:
            raise InputError(f"training.continue_from: {id} has no weights. Name a model that was trained.")
        if "adapter" not in stages:
            raise InputError(
                f"training.continue_from: {id} is {parent.status} and has no adapter. Train it first."
            )
        key = stages["adapter"].key
        return {"key": key, "base_model": stages["base_model"].key} if key else None

    def _precheck_data(self, config: Spec | RewardTraining, skip: set[str]) -> None:
        addresses = [address for address in as_list(config.dataset) if address not in skip]
        reading = config.model_dump_json(include=set(DatasetConfig.model_fields))
        if reading not in self._reports:
            files = {
                name: file for address in addresses for name, file in _files_at(self._yard, address).items()
            }
            if not files:
                return
            self._reports[reading] = check_files(files, config, _PRECHECKED_ROWS)
        report = self._reports[reading]
        if report.bad_rows and not config.skip_bad_rows:
            raise InputError(
                "The dataset has bad rows; `modelyard dataset check` lists them all. Fix them, or set "
                "`skip_bad_rows: true` to train without them."
                + "".join(f"\n  {row}" for row in report.problems[:10])
            )
        if report.kind:
            check_method(config.training, report.kind)


def _files_at(yard: Yard, address: str) -> dict[str, Path]:
    """The data files that can be read without the network, by the names that messages should give them."""
    if address.startswith(UPLOAD):
        return uploaded_files(yard, address)
    return (
        {str(file): file for file in snapshots.data_files_at(Path(address)).values()}
        if is_local(address)
        else {}
    )


def _precheck_prompts(yard: Yard, spec: Spec, skip: set[str]) -> None:
    """Refuse a bad prompt set now. It would otherwise show once the model is live, where no retry can fix it."""
    for config in (spec.safety, spec.evaluation):
        if config and config.prompts and config.prompts not in skip:
            from modelyard.evaluation.accuracy import check_min_accuracy
            from modelyard.evaluation.scorers import load_scorer

            for name, file in _files_at(yard, config.prompts).items():
                prompts = read_prompts(file)
                if isinstance(config, EvaluationConfig):
                    try:
                        check_min_accuracy(config, prompts)
                        if config.scorer == "assertions":
                            load_scorer(config.scorer, prompts)
                    except InputError as error:
                        raise InputError(f"{name}: {error}") from None
