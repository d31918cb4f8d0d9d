import json
import secrets
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modelyard.arena.imports import import_votes
from modelyard.arena.leaderboard import leaderboard
from modelyard.arena.preferences import export_preferences
from modelyard.core.errors import InputError
from modelyard.registry.tables import vote_imports

HEADER = "model_a,model_b,winner\n"


@pytest.fixture
def load(ring, tmp_path):
    def load(text, name="votes.csv", arena="ring", **options):
        (tmp_path / name).write_bytes(text.encode())
        return import_votes(ring.yard.votes, tmp_path / name, arena, **options)

    return load


def records(ring):
    return {row.id: (row.wins, row.losses, row.ties) for row in leaderboard(ring.yard.database)}


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "x,7,model_a\nx,7,model_a\n7,x,model_a\n7,x,tie\n",
        "\ufeffOur votes\r\n\r\nWinner;Left;Right\r\n"
        "LEFT; x ;7\r\nRight;7;x\u200b\r\nleft;7;x\xa0\r\nTie;x;7\r\n;;\r\n",
        "Model A\tModel B\twinner\nx\t7\tA\n7\tx\tx\nx\t7\tModel B\nx\t7\ttie (bothbad)",
        "\n".join(
            json.dumps({"left": "x", "right": 7, "winner": w}) for w in ("left", "model_a", "right", "tie")
        ),
    ],
)
def test_the_forms_that_people_use(ring, load, text):
    assert load(text, "votes").imported == 4
    assert records(ring) == {"x": (2, 1, 1), "7": (1, 2, 1)}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("x,y,z", "the winner 'z' is neither side"),
        ("x,y,", "winner is empty"),
        (",y,tie", "model_a is empty"),
        ("x,x,tie", "both models are 'x'"),
        ("b,a,a", "the winner 'a' could be a side or a model's name"),
        ("x,\x1b[2J,tie", "model_b must be at most 200 printable"),
        ("x,y,tie,more", "it has more cells"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_imported(ring, load, row, problem):
    with pytest.raises(InputError) as caught:
        load(f"{HEADER}x,y,tie\n{row}\nx,y,tie\n")
    assert f"votes.csv, row 2 (line 3): {problem}" in str(caught.value)
    assert records(ring) == {}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "holds no votes"),
        (HEADER, "holds no votes"),
        ("left,right,result\nx,y,left\n", "needs 'winner'. Its columns are: left, right, result"),
        ("left,model_a,right,winner\nx,z,y,left\n", "'left' and 'model_a' mean the same"),
        ('{"left": ["x"], "right": "y", "winner": "tie"}', "model_a must be text"),
    ],
)
def test_a_file_of_the_wrong_shape_is_explained(load, text, problem):
    with pytest.raises(InputError, match=problem):
        load(text)


def test_the_arena_must_be_one_that_a_spec_could_name(load):
    with pytest.raises(InputError, match="Try 'my-arena'"):
        load(HEADER + "x,y,tie\n", arena="my arena")


def test_a_file_is_imported_once_and_a_grown_one_from_where_it_was(ring, load):
    text = HEADER + "x,y,model_a\n" * 3
    assert load(text).imported == 3
    assert load(text).imported == 0
    assert load(text.replace("\n", "\r\n"), "copy.csv").imported == 0
    grown = load(text + "x,y,model_a\nx,y,tie\n")
    assert (grown.imported, grown.already_imported) == (2, 3)
    assert records(ring)["x"] == (4, 0, 1)
    assert load(text + "x,y,model_a\n", "another.csv", skip_repeats=True).imported == 0
    assert load(text, arena="other").imported == 3


def test_files_that_differ_in_any_column_are_different_votes(load):
    assert [load(f"day,{HEADER}{day},x,y,tie\n").imported for day in (1, 2)] == [1, 1]


def test_the_voter_cap_holds_for_imports(ring, load):
    ring.configure(voter_cap=2)
    assert load("worker," + HEADER + "ann,x,y,a\n" * 5 + "bob,x,y,b\n").over_cap == 3
    assert records(ring)["x"] == (2, 1, 0)


def test_votes_with_their_text_become_preferences(ring, load, tmp_path):
    load("prompt,response_a,response_b," + HEADER + "Hi,Go away,Hello,x,y,model_b\nHi,,,x,y,model_b\n")
    assert export_preferences(ring.yard.database, "ring", "people", tmp_path / "out") == 1
    assert json.loads((tmp_path / "out").read_text())["chosen"][0]["content"] == "Hello"


def test_names_that_differ_only_in_case_or_spacing_are_pointed_out(ring, tmp_path):
    file = tmp_path / "votes.csv"
    file.write_text("left,right,winner\nGPT 4,llama,left\ngpt-4,llama,left\n")
    summary = import_votes(ring.yard.votes, file, "ring")
    assert summary.models == 3
    assert summary.notes == ["'GPT 4' and 'gpt-4' look alike, but count as different models."]


@pytest.mark.parametrize("name", ["ALPHA", "alpha.", "\uff41\uff4c\uff50\uff48\uff41", "(alpha)"])
def test_a_look_alike_is_pointed_out_beside_a_name_that_the_arena_has(load, name):
    assert load(HEADER + "alpha,alpha+,tie\n").notes == []
    [note] = load(HEADER + f"{name},beta,tie\n").notes
    assert all(word in note for word in (repr(name), "'alpha'", "look alike"))


def numbered(ids, winner="model_b"):
    return "id," + HEADER + "".join(f"{id},x,y,{winner}\n" for id in ids)


def test_a_row_is_known_by_its_id_in_any_file_order_or_format(ring, load):
    load(numbered(range(8)))
    grown = load(numbered([5, 8, 7, 6, 4, 3, 2, 1, 0]), "export-2.csv")
    assert (grown.imported, grown.already_imported) == (1, 8)
    rows = [{"ID": id, "left": "y", "right": "x", "winner": "left", "exported": "today"} for id in (8, 9)]
    assert load("\n".join(map(json.dumps, rows)), "export-3.jsonl").imported == 1
    assert records(ring)["x"] == (0, 10, 0)


def test_an_id_that_numbers_the_question_does_not_merge_its_voters(load):
    assert [load(f"id,worker,{HEADER}7,{voter},x,y,tie\n").imported for voter in ("ann", "bo", "ann")] == [
        1,
        1,
        0,
    ]


def test_new_votes_that_equal_earlier_ones_can_be_imported_on_the_users_word_but_once(ring, load):
    load(HEADER + "x,y,a\nx,y,b\nx,y,a\n")
    week = HEADER + "x,y,b\nx,y,a\n"
    with pytest.raises(InputError, match="--all-new"):
        load(week)
    assert [load(week, all_new=True).imported for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("grown", [range(9), [8, *range(8)]])
def test_what_the_first_release_imported_is_known_in_a_grown_file_and_from_then_on(ring, load, grown):
    stored = "d2df48c672ae04f21a21fbf7cb5316893f97276f44b56e0a3636c8843e7860ff"  # of numbered(range(8))
    with ring.yard.database.write() as connection:
        connection.execute(vote_imports.insert().values((1, "ring", "people", "'old.csv'", 8, stored, 0)))
    assert load(numbered(grown), "new.csv").imported == 1
    assert load(numbered([3, 9, 1])).imported == 1


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.lists(st.sampled_from(["x,y,a", "x,y,b", "x,z,tie"]), min_size=1), min_size=1, max_size=4))
def test_each_row_counts_as_often_as_the_file_that_has_most_of_it(load, files):
    arena, most = f"a{secrets.token_hex(8)}", Counter()
    for rows in files:
        assert (
            load(HEADER + "\n".join(rows), arena=arena, skip_repeats=True).imported
            == (Counter(rows) - most).total()
        )
        most |= Counter(rows)
