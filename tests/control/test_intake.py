from concurrent.futures import ThreadPoolExecutor

import pytest

from modelyard.control.cleanup import collect_garbage
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.errors import InputError
from modelyard.installation.spec import spec_of
from tests.homes import write_chats


@pytest.fixture
def ask(yard, tmp_path):
    write_chats(tmp_path / "chats.jsonl")

    def ask(options=None, **fields):
        spec = {"name": "bot", "base_model": "org/base", "dataset": "chats.jsonl"}
        document = Document(fields if "from" in fields else spec | fields, "bot.yaml")
        return submit(yard, document, "test", **{"folder": tmp_path} | (options or {}))

    return ask


def data_key(submission):
    return submission.sources[spec_of(submission).dataset]["key"]


def test_local_data_is_copied_so_that_later_edits_change_nothing(yard, ask, tmp_path):
    original = (tmp_path / "chats.jsonl").read_bytes()
    [first] = ask()
    write_chats(tmp_path / "chats.jsonl", "Another answer.")
    [second] = ask()
    collect_garbage(yard)

    assert (first.id, second.id) == ("bot-v1", "bot-v2")
    assert data_key(first) != data_key(second)
    assert yard.store.read(yard.store.find(data_key(first)), "chats.jsonl") == original


def test_a_template_that_never_ends_is_refused_and_one_that_needs_a_model_is_not(ask):
    with pytest.raises(InputError, match=r"bot\.yaml: The spec's template runs for more than its limit"):
        ask(template="{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
    assert ask(template="{{ pad_token + messages[0].content }}")


def test_concurrent_submitters_get_distinct_versions(ask):
    with ThreadPoolExecutor(6) as pool:
        ids = [created.id for [created] in pool.map(lambda _: ask(), range(6))]
    assert sorted(ids) == [f"bot-v{version}" for version in range(1, 7)]


def test_from_takes_the_parents_settings_and_very_data(ask, tmp_path):
    [parent] = ask(training={"epochs": 7, "seed": 3})
    (tmp_path / "chats.jsonl").unlink()
    [child] = ask({"overrides": {"training.seed": 4}}, **{"from": parent.id})

    assert (child.id, spec_of(child).training.epochs, spec_of(child).training.seed) == ("bot-v2", 7, 4)
    assert data_key(child) == data_key(parent)


def test_a_sweep_expands_into_submissions_that_share_their_data_and_only_train(ask):
    members = ask(sweep={"training.learning_rate": [0.1, 0.2], "training.lora_rank": [4, 8]})
    points = {(spec_of(each).training.learning_rate, spec_of(each).training.lora_rank) for each in members}
    assert points == {(0.1, 4), (0.1, 8), (0.2, 4), (0.2, 8)}
    assert len({(data_key(each), each.sweep) for each in members}) == 1
    assert {each.until for each in members} == {"adapter"}


def test_flags_are_not_lost_on_a_sweep(ask):
    sweep = {"training.seed": [1, 2], "deploy_best": True}
    assert not spec_of(ask({"until": "adapter"}, sweep=sweep)[0]).sweep.deploy_best
    with pytest.raises(InputError, match=r"training\.seed is both set and swept"):
        ask({"overrides": {"training.seed": 3}}, sweep=sweep)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dataset": "missing.jsonl"}, r"bot.yaml: dataset: .*missing.jsonl does not exist"),
        ({"dataset": "ftp://files.example/chats.jsonl"}, "this kind of address cannot be read"),
        ({"dataset": "s3://key:password@bucket/chats.jsonl"}, "holds a secret"),
        ({"training": {"method": "dpo"}}, "dpo"),
        ({"compute": "locl"}, "Did you mean 'local'"),
        (
            {"training": {"nodes": 2}},
            "bot.yaml: training.nodes is 2, .* 'local' is this machine alone. Set `compute`",
        ),
        (
            {"reward_model": {"dataset": "chats.jsonl", "training": {"nodes": 2}}},
            "reward_model.training.nodes is 2",
        ),
        ({"sweep": {"training.epochs": [1, -1]}}, "training.epochs: must be greater than 0"),
        ({"sweep": {"name": ["a", "b"]}}, "cannot vary"),
        ({"evaluation": {"prompts": "chats.jsonl", "scorer": "judge"}}, "there is no judge"),
        ({"evaluation": {"prompts": ""}}, "evaluation.prompts"),
        ({"safety": {"prompts": "numbers.csv"}}, "numbers.csv, row 1: it has no prompt"),
        ({"sweep": {"split_seed": [1, 2], "deploy_best": True}}, "losses on different rows"),
        ({"from": "bot-v9"}, "There is no submission 'bot-v9'"),
        ({"dataset": "votes://nowhere"}, "has no decisive votes"),
    ],
)
def test_wrong_input_is_refused_and_leaves_no_submission(yard, ask, tmp_path, fields, message):
    (tmp_path / "numbers.csv").write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match=message):
        ask(**fields)
    assert yard.submissions.find() == []


def test_bad_rows_stop_the_submission_unless_the_spec_skips_them(ask, tmp_path):
    with (tmp_path / "chats.jsonl").open("a") as file:
        file.write('{"messages": [{"role": "user", "content": "No reply."}]}\n')
    with pytest.raises(InputError, match="row 13"):
        ask()
    assert ask(skip_bad_rows=True)[0].id == "bot-v1"
