"""Reads a spec's data into a training and a held-out file, and measures it with the model's tokenizer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.lengths import TEXT_WINDOW, LengthSummary, token_lengths
from modelyard.datasets.prepare import DatasetSummary, prepare
from modelyard.installation.addresses import VOTES, as_list
from modelyard.stages.inputs import Input, data_folder, data_input, model_input, model_outline
from modelyard.stages.step import Product, Step
from modelyard.store.manifest import artifact_key
from modelyard.training.config import TrainingConfig, check_method
from modelyard.training.shape import ModelShape

CODE_VERSION = "4"


def build_dataset(step: Step) -> Product:
    spec = step.spec
    if spec.dataset is None:
        return Product()
    # A model's lineage names the rows that it learned from, even if its files would be read differently now.
    if step.kept("adapter") and (kept := step.kept("dataset")):
        return kept
    product = prepare_data(step, spec)
    check_method(spec.training, product.summary["kind"])

    chat_format = spec.chat_format_for(product.summary)
    addresses = as_list(spec.dataset)
    votes = [step.submission.sources[address]["key"] for address in addresses if address.startswith(VOTES)]
    facts = {
        "lengths": measure_lengths(step, product, spec.base_model, chat_format, spec.training),
        "sources": ", ".join(addresses),
        "vote_snapshot": ", ".join(votes) or None,
    }
    return replace(product, summary=product.summary | facts)


def measure_lengths(
    step: Step, dataset: Product, address: str, chat_format: ChatFormat, training: TrainingConfig
) -> dict[str, Any]:
    """Lengths are stored apart from the rows, so that models with other tokenizers share a dataset and its split."""

    def measure(*_: Path) -> LengthSummary:
        with model_outline(step, address) as model:
            encoder, context = ChatEncoder.load(model, chat_format), ModelShape.read(model).context_length
            limit, window = training.length_limit(context), training.max_length or TEXT_WINDOW
            return token_lengths(step.folder_of(str(dataset.key)), encoder, limit, window)

    key = artifact_key(
        "token_lengths",
        CODE_VERSION,
        dataset=dataset.key,
        model=model_input(step, address).identity,
        chat_format=chat_format,
        max_length=training.max_length,
    )
    return step.obtain_here(key, measure).summary


def prepare_data(step: Step, config: DatasetConfig) -> Product:
    sources = [(address, data_input(step, address)) for address in as_list(config.dataset)]

    def build(output: Path, resume: Path) -> DatasetSummary:
        files: dict[str, Path] = {}
        for number, (address, source) in enumerate(sources):
            folder = data_folder(step, source, resume / str(number))
            files |= {_shown(address, source, name): folder / name for name in source.files}
        return prepare(files, config, output, step.reporter)

    reading = config.model_dump(include=set(DatasetConfig.model_fields) - {"dataset"})
    data = [source.identity for _, source in sources]
    return step.obtain_here(artifact_key("dataset", CODE_VERSION, data=data, reading=reading), build)


def _shown(address: str, source: Input, name: str) -> str:
    is_the_file = len(source.files) == 1 and address.endswith(name)
    return address if is_the_file else f"{address.rstrip('/')}/{name}"
