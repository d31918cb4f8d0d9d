from modelyard.chat.encoder import ChatEncoder
from modelyard.datasets.lengths import token_lengths
from tests import tiny
from tests.datasets.samples import as_jsonl, assistant, save, user


def measure(folder, rows, max_length):
    encoder = ChatEncoder.load(tiny.write_tokenizer(folder / "model"))
    save(folder, "train.jsonl", as_jsonl(rows))
    return encoder, token_lengths(folder, encoder, max_length)


def test_percentiles_and_truncation(tmp_path):
    rows = [{"messages": [user("Q"), assistant("#" * count)]} for count in range(1, 101)]
    encoder, summary = measure(tmp_path, rows, 90)
    frame = len(encoder.examples(rows[0]["messages"])[0].ids) - 1
    assert summary.percentiles == {f"p{n}": frame + n for n in (50, 90, 95, 99)} | {"max": frame + 100}
    assert (summary.truncated_rows, summary.truncated_share) == (frame + 10, (frame + 10) / 100)
    assert summary.lost_token_share == sum(range(frame + 11)) / (100 * frame + 5050)


def test_a_pair_is_as_long_as_its_longer_side(tmp_path):
    row = {"prompt": [user("Q")], "chosen": [assistant("#")], "rejected": [assistant("#" * 50)]}
    encoder, summary = measure(tmp_path, [row], 40)
    assert summary.percentiles["max"] == len(encoder.reply(row["prompt"], row["rejected"]).ids)


def test_a_large_set_is_sampled_throughout(tmp_path):
    _, summary = measure(tmp_path, [{"text": "#"}] * 2500 + [{"text": "#" * 20}] * 2500, 10)
    assert (summary.rows, summary.measured_rows) == (5000, 2000)
    assert 11 < summary.mean < 12


def test_plain_text_is_split_into_windows_and_loses_nothing(tmp_path):
    _, summary = measure(tmp_path, [{"text": "#" * 50}], 10)
    assert (summary.truncated_rows, summary.lost_token_share, summary.percentiles["max"]) == (0, 0, 51)


def test_memory_is_planned_for_a_long_row_that_the_sample_missed(tmp_path):
    rows = [{"messages": [user("Q"), assistant("#" * (300 if row == 0 else 1))]} for row in range(9000)]
    _, summary = measure(tmp_path, rows, 2048)
    assert summary.percentiles["max"] < 300 < summary.longest_example
