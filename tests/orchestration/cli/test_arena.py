import csv
import io
import json
import sys

import pytest

from modelyard.control.promotion import trial_changes
from modelyard.control.retirement import review
from orchestration.cli.app import main


@pytest.fixture
def modelyard(monkeypatch, capsys):
    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["modelyard", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        assert (ended.value.code or 0) == code
        return capsys.readouterr()

    return run


def test_import_then_read_in_every_format(modelyard, tmp_path):
    file = tmp_path / "votes.csv"
    file.write_text("left,right,winner\n" + "x,[bold]y,left\n" * 3 + "x,[bold]y,right\n")
    assert (
        modelyard("votes", "import", file, "--arena", "ring").out
        == "Imported 4 votes on 2 models into 'ring'.\n"
    )
    assert "Nothing was added" in modelyard("votes", "import", file, "--arena", "ring").out
    rows = json.loads(modelyard("leaderboard", "--json").out)
    assert [(row["id"], row["battles"], row["win_ratio"]) for row in rows] == [
        ("x", 4, 0.75),
        ("[bold]y", 4, 0.25),
    ]
    table = list(csv.DictReader(io.StringIO(modelyard("leaderboard", "--arena", "ring", "--csv").out)))
    assert table[0] == {name: "" if value is None else str(value) for name, value in rows[0].items()}
    assert modelyard("leaderboard").out.splitlines()[3].split()[:3] == [
        "2",
        "[bold]y",
        f"{rows[1]['rating']:.0f}",
    ]


@pytest.fixture
def imported(modelyard, tmp_path):
    def run(header, rows, *flags, code=0):
        (tmp_path / "votes.csv").write_text("\n".join([header, *rows]))
        return modelyard("votes", "import", tmp_path / "votes.csv", "--arena", "ring", *flags, code=code)

    return run


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("left,right,winner", ["x,y,a", "x,y,b", "x,y,a"], ["x,y,b", "x,y,a", "x,y,tie"]),
        ("id,left,right,winner", ["1,x,y,a", "2,x,y,a", "9,x,y,a"], ["1,x,y,b", "2,x,y,a", "3,x,y,a"]),
    ],
    ids=["no ids", "ids that start again"],
)
@pytest.mark.parametrize(("answer", "battles"), [("--all-new", 6), ("--skip-repeats", 4)])
def test_votes_that_only_look_like_repeats_stop_the_import(
    modelyard, imported, header, first, second, answer, battles
):
    def counted():
        return json.loads(modelyard("leaderboard", "--json").out)[0]["battles"]

    imported(header, first)
    asked = imported(header, second, code=2).err
    assert ("--all-new" in asked, "--skip-repeats" in asked, counted()) == (True, True, 3)
    for _ in range(2):
        imported(header, second, answer)
        assert counted() == battles


def test_no_single_voter_retires_a_model_though_every_vote_is_rated(modelyard, imported, ring):
    def retired_after(votes):
        imported("voter,left,right,winner", [f"{voter},{rival},{poor},left" for voter, rival in votes])
        return [verdict.submission.id for verdict in review(ring.yard)]

    poor, good, other = map(ring.deploy, ("poor", "good", "other"))
    assert retired_after([("ann", good), ("ann", other)] * 50 + [("bo", good)]) == []
    assert json.loads(modelyard("leaderboard", "--json").out)[-1]["losses"] == 101
    ring.configure(retirement={"one_voter_suffices": True})
    assert [verdict.submission.id for verdict in review(ring.yard)] == [poor]
    ring.configure()
    assert retired_after([(number, good) for number in range(13)]) == []
    assert retired_after([("the fifteenth", good)]) == [poor]


def test_no_single_voter_promotes_a_challenger(imported, ring):
    ring.configure(promote_challenger=True)
    alias, challenger = ring.yard.aliases.promote(ring.deploy("bot"), "test", "", 0), ring.deploy("bot")
    for voter, promotions in (("ann", 0), ("bo", 1)):
        imported("voter,left,right,winner", [f"{voter},{challenger},{alias.current},left"] * 15)
        assert len(list(trial_changes(ring.yard, alias))) == promotions


def test_no_name_becomes_a_formula(modelyard, ring):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1", '="a",b']
    for name in names:
        ring.play("plain", name, 1)
    rows = list(csv.DictReader(io.StringIO(modelyard("leaderboard", "--csv").out)))
    assert {row["id"] for row in rows} == {"plain", *(f"'{name}" for name in names)}
    assert float(rows[-1]["rating_low"]) < 0, "a negative number stays a number"


def test_an_empty_board_says_where_votes_are_to_be_had(modelyard, ring):
    assert modelyard("leaderboard", "--json").out == "[]\n"
    assert "No votes yet" in modelyard("leaderboard").err
    ring.play(ring.deploy("x"), "y", 1, source="model")
    assert "--model-labelled" in modelyard("leaderboard").err
    assert "100%" in modelyard("leaderboard", "--model-labelled").out


def test_wrong_input_exits_2(modelyard, tmp_path):
    missing = modelyard("votes", "import", tmp_path / "none.csv", "--arena", "a", "--json", code=2)
    assert "does not exist" in json.loads(missing.out)["error"]
    assert "no arena 'a'" in modelyard("leaderboard", "--arena", "a", code=2).err
    assert "not both" in modelyard("leaderboard", "--json", "--csv", code=2).out


def test_a_name_beyond_the_terminals_encoding_is_escaped(modelyard, ring, monkeypatch):
    ring.play("Café", "plain", 1)
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    modelyard("leaderboard")
    assert rb"Caf\xe9" in terminal.buffer.getvalue()
