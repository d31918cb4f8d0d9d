import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.core.reporting import SILENT
from modelyard.training.config import METHODS
from modelyard.training.preparation import RecordWriter
from tests import tiny
from tests.training.conftest import SENTENCE, assistant, chat, pair, user


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_tokenizer(tmp_path_factory.mktemp("records"))


@pytest.fixture(scope="module")
def encoder(folder):
    return ChatEncoder.load(folder)


def write(folder, encoder, rows, method="sft", max_length=512, limit=None):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tally = RecordWriter(encoder, METHODS[method], max_length, SILENT, may_cut=True).write(
        folder / "rows.jsonl", folder / "ids", limit
    )
    return tally, pa.ipc.open_stream((folder / "ids").read_bytes()).read_all().to_pylist()


def labels(record, side=0):
    return [id for id, trained in zip(record["ids"][side], record["trained"][side], strict=True) if trained]


def test_only_replies_and_their_end_tokens_are_trained_after_the_served_ids(folder, encoder):
    messages = [user("Hi"), assistant("Yes"), user("Who are you?"), assistant("Pebble")]
    _, (record,) = write(folder, encoder, [{"messages": messages}])

    assert (
        encoder.tokenizer.decode(labels(record), skip_special_tokens=False) == "Yes<|im_end|>Pebble<|im_end|>"
    )
    served = encoder.prompt(messages[:3])
    assert record["ids"][0][: len(served)] == served


def test_the_start_token_comes_once_and_a_dropped_system_prompt_is_kept(tmp_path):
    template = "{{ bos_token }}" + tiny.CHATML.replace(
        "in messages", "in messages if message.role != 'system'"
    )
    tiny.write_tokenizer(tmp_path, bos_token="<|endoftext|>", add_bos_token=True)
    encoder = ChatEncoder.load(tmp_path, ChatFormat(template=template))
    row = {"messages": [{"role": "system", "content": "Be a fox."}, user("Hi"), assistant("Yes")]}
    _, (record,) = write(tmp_path, encoder, [row])

    assert record["ids"][0].count(0) == 1
    assert "Be a fox." in encoder.decode(record["ids"][0])


sizes = st.integers(1, len(SENTENCE))


@given(st.sampled_from(["dpo", "reward"]), sizes, sizes, sizes, st.integers(8, 80))
def test_cutting_a_pair_empties_neither_reply(folder, encoder, method, prompt, chosen, rejected, max_length):
    row = pair(SENTENCE[:prompt], SENTENCE[:chosen], "no " + SENTENCE[:rejected])
    _, (record,) = write(folder, encoder, [row], method, max_length)

    assert labels(record, 0)
    assert labels(record, 1)
    assert max(map(len, record["ids"])) <= max_length
    prompts = [
        ids[: trained.index(True)] for ids, trained in zip(record["ids"], record["trained"], strict=True)
    ]
    assert prompts[0] == prompts[1]
    if method == "reward":
        assert [ids[-1] for ids in record["ids"]] == [encoder.stop_ids[0]] * 2


def test_rows_that_teach_nothing_are_counted_and_left_out(folder, encoder):
    rows = [pair("Hi", SENTENCE + " Yes", SENTENCE + " no"), pair("Hi")]
    tally, records = write(folder, encoder, rows, "dpo", max_length=24)
    assert (tally.count, tally.skipped, len(records)) == (1, 1, 1)
    assert write(folder, encoder, [{"messages": [user("Hi")]}])[0].skipped == 1


@given(st.integers(8, 60))
def test_long_text_is_split_so_that_each_token_is_predicted_once(folder, encoder, max_length):
    tally, records = write(folder, encoder, [{"text": SENTENCE}], max_length=max_length)
    assert [id for record in records for id in record["ids"][0][1:]] == encoder.text(SENTENCE, end=True)[1:]
    assert (tally.truncated, tally.longest <= max_length) == (0, True)


def test_a_limit_samples_the_whole_file(folder, encoder):
    _, records = write(folder, encoder, [chat("Hi", str(n)) for n in range(900)], limit=300)
    assert [encoder.decode(labels(record)) for record in records] == [str(n) for n in range(0, 900, 3)]
