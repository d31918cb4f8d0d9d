import json

from modelyard.arena.preferences import export_preferences
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.reading import check
from modelyard.registry.votes import last_vote


def chosen(ring, path, up_to=None):
    source = ring.yard.settings.arena("ring").preferences_from
    count = export_preferences(ring.yard.database, "ring", source, path, up_to)
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert count == len(rows)
    return [(row["chosen"][0]["content"], row["rejected"][0]["content"]) for row in rows]


def test_only_counted_choices_between_two_kept_replies_are_exported(ring, tmp_path):
    ring.configure(voter_cap=1)
    assert last_vote(ring.yard.database, "ring", "people") == 0
    ring.battle("x", "y", "b")
    snapshot = last_vote(ring.yard.database, "ring", "people")
    ring.battle("x", "y", "a")
    ring.battle("x", "y", "tie", voter="1")
    ring.battle("x", "y", "a", prompt=None, replies=(None, None), voter="2")
    ring.battle("x", "y", "a", replies=("same", "same "), voter="3")
    ring.battle("x", "y", "a", replies=("something", ""), voter="4")
    ring.battle("x", "y", "a", replies=("judged", "by a model"), source="model")
    assert last_vote(ring.yard.database, "ring", "people") == snapshot
    ring.battle("x", "y", "a", replies=("later", "still"), voter="5")
    path = tmp_path / "preferences.jsonl"
    assert chosen(ring, path, snapshot) == [("two", "one")]
    assert chosen(ring, path) == [("two", "one"), ("later", "still")]
    ring.configure(preferences_from="model")
    assert chosen(ring, path) == [("judged", "by a model")]


def test_whatever_a_voter_typed_the_file_is_a_sound_dataset(ring, tmp_path):
    for prompt in (
        "half \ud83d a pair",
        "nul \0 here",
        "line\u2028break",
        "\\u0000 typed out",
        "日本語",
        " ",
    ):
        ring.battle("x", "y", "a", prompt=prompt)
    path = tmp_path / "preferences.jsonl"
    export_preferences(ring.yard.database, "ring", "people", path)
    report = check(path, DatasetConfig())
    assert (report.kind, report.rows, report.problems) == ("preference", 5, [])
    assert json.loads(path.read_bytes().splitlines()[3])["prompt"][0]["content"] == "\\u0000 typed out"
