import pytest

from modelyard.core.documents import parse_document
from modelyard.core.errors import InputError
from modelyard.core.schema import parse
from modelyard.datasets.config import DatasetSummary
from modelyard.installation.spec import Spec


def read(text):
    document = parse_document(f"name: bot\nbase_model: org/base\n{text}", "bot.yaml")
    return parse(Spec, document.data, document.origin, document.lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("datset: a.jsonl", "bot.yaml, line 3: datset: no such field. Did you mean 'dataset'?"),
        ("training:\n  epoch: 2", "line 4: training.epoch: no such field. Did you mean 'epochs'?"),
        ("training: {lr: 0.1}", "Did you mean 'learning_rate'?"),
        ("learning_rate: 0.1", "Did you mean 'training.learning_rate'?"),
        ("training: {epochs: 0}", "training.epochs: must be greater than 0, got 0."),
        ("training: {learning_rate: .nan}", "training.learning_rate: must be a finite number"),
        ("quantization: Q8", "'Q8' is not allowed. Did you mean 'q8'?"),
        ("engine: vllm\nquantization: q5", "vLLM has no 5-bit format"),
        ("training: 3", "expected a block"),
        ("generation: {best_of: 17}", "generation.best_of: must be less than or equal to 16"),
        ("generation: {best_of: 4}", "needs a `reward_model`"),
        (
            "reward_model: {dataset: a.csv, trainng: {}}",
            "reward_model.trainng: no such field. Did you mean 'training'?",
        ),
        ("arena: my arena", "Try 'my-arena'."),
        ("resubmit: {cron: weekly}", "is not a cron schedule"),
        ("sweep: {training.epochs: 3}", "needs a list of values"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_fix(text, message):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert message in str(refusal.value)


def test_every_mistake_is_listed_at_once():
    with pytest.raises(InputError) as refusal:
        read("quantisation: q8\ngeneration: {temperature: -1}")
    assert len(str(refusal.value).splitlines()) == 2


def test_a_number_that_yaml_takes_for_text_is_a_number():
    assert read("dataset: a.jsonl\ntraining: {learning_rate: 1e-3}").training.learning_rate == 0.001


@pytest.mark.parametrize(
    "sweep", ["{training.seed: [1, 2]}", "{training: {seed: [1, 2]}}", "{grid: {training.seed: [1, 2]}}"]
)
def test_a_grid_can_be_written_in_each_likely_way(sweep):
    assert read(f"dataset: a.jsonl\nsweep: {sweep}").sweep.grid == {"training.seed": [1, 2]}


def test_thinking_is_on_only_if_the_data_reasons_and_the_spec_does_not_say_otherwise():
    specs = [read(""), read("template_variables: {enable_thinking: false}")]
    datasets = [DatasetSummary.model_construct(reasoning_rows=rows) for rows in (0, 1)]
    formats = [spec.chat_format_for(data) for spec in specs for data in datasets]
    assert [each.template_variables.get("enable_thinking") for each in formats] == [None, True, False, False]


def test_a_stored_spec_reads_back_the_same():
    spec = read("dataset: a.jsonl\nreward_model: {dataset: b.csv}\nevaluation: {prompts: c.csv}")
    assert Spec.model_validate(spec.model_dump(mode="json", by_alias=True)) == spec
