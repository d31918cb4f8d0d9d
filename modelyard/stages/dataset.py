"""Reads a spec's data into a training and a held-out file, and measures it with the model's tokenizer."""

from pathlib import Path

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.datasets.config import DatasetConfig, DatasetSummary, LengthSummary
from modelyard.datasets.lengths import TEXT_WINDOW, token_lengths
from modelyard.datasets.prepare import prepare
from modelyard.installation.addresses import VOTES, as_list
from modelyard.installation.spec import RewardTraining, WeightsSpec
from modelyard.installation.stage_table import DATASET, PreparedDataset
from modelyard.stages.inputs import Input, data_folder, data_input, model_input, model_outline
from modelyard.stages.step import Product, Step
from modelyard.store.manifest import artifact_key
from modelyard.training.config import TrainingConfig, check_method
from modelyard.training.shape import ModelShape


def with_lengths(
    step: Step, rows: Product, training: TrainingConfig, address: str, chat_format: ChatFormat
) -> PreparedDataset:
    """The rows' summary, with their lengths in the tokens of the model at `address`.

    Lengths are stored apart from the rows, so that models with other tokenizers share a dataset and its split.
    """

    def measure(*_: Path) -> LengthSummary:
        with model_outline(step, address) as model:
            encoder, context = ChatEncoder.load(model, chat_format), ModelShape.read(model).context_length
            limit, window = training.length_limit(context), training.max_length or TEXT_WINDOW
            return token_lengths(step.folder_of(str(rows.key)), encoder, limit, window)

    key = artifact_key(
        "token_lengths",
        DATASET.version,
        dataset=rows.key,
        model=model_input(step, address).identity,
        chat_format=chat_format,
        max_length=training.max_length,
    )
    return DATASET.parse(rows.summary | {"lengths": step.obtain_here(key, measure).summary})


def origins_of_rows(step: Step) -> dict[str, str | None]:
    addresses = as_list(step.weights_spec.dataset)
    votes = [step.submission.sources[address]["key"] for address in addresses if address.startswith(VOTES)]
    return {"sources": ", ".join(addresses), "vote_snapshot": ", ".join(votes) or None}


def prepare_data(step: Step, config: WeightsSpec | RewardTraining) -> Product:
    """Read and split the rows, and refuse them if the training method cannot learn from their kind."""
    sources = [(address, data_input(step, address)) for address in as_list(config.dataset)]

    def build(output: Path, resume: Path) -> DatasetSummary:
        files: dict[str, Path] = {}
        for number, (address, source) in enumerate(sources):
            folder = data_folder(step, source, resume / str(number))
            files |= {_shown(address, source, name): folder / name for name in source.files}
        return prepare(files, config, output, step.reporter)

    reading = config.model_dump(include=set(DatasetConfig.model_fields) - {"dataset"})
    data = [source.identity for _, source in sources]
    rows = step.obtain_here(DATASET.key(data=data, reading=reading), build)
    check_method(config.training, DatasetSummary.model_validate(rows.summary).kind)
    return rows


def _shown(address: str, source: Input, name: str) -> str:
    is_the_file = len(source.files) == 1 and address.endswith(name)
    return address if is_the_file else f"{address.rstrip('/')}/{name}"
