"""An external API, a function that asks it and a blend of the two, through the real command line."""

import pytest

from tests.evaluation.conftest import scripted, speaker  # noqa: F401

pytestmark = pytest.mark.slow
KEY = "a-planted-key-5678"


def test_models_without_weights_live_as_any_other(installation, scripted):  # noqa: F811
    api, home = scripted(speaker("Paris")), installation
    home.environment["THEIRS"] = KEY
    (home.path / "router.py").write_text("def reply(request, ask):\n    return ask('big').text.upper()\n")
    home.configure(
        {
            "external": {"incumbent": {"url": f"{api.url}/v1", "model": "big", "api_key_variable": "THEIRS"}},
            "functions": {"router": {"function": "router.py:reply"}},
        }
    )

    def submit(name, **fields):
        return home.submit(name=name, base_model=None, arena="chat", **fields)

    assert submit("big", external="incumbent")["status"] == "deployed"
    home.run("promote", "big-v1")
    submit("loud", function="router")
    submit("mix", blend={"big-v1": 1, "loud-v1": 1})

    assert api.keys == {f"Bearer {KEY}"}
    assert home.yard.journal.stages("mix-v1")["endpoint"].summary["stress"]["passed"]
    assert {row["id"] for row in home.json("leaderboard")} == {"big-v1", "loud-v1", "mix-v1"}
    assert home.run("chat", "mix-v1", "Hi").stdout in ("Paris\n", "PARIS\n")
    assert home.run("chat", "loud-v1", "Hi").stdout == "PARIS\n"
    assert not list(home.path.glob("endpoints/*")), "none of the three has a port"
    assert home.run("chat", "big", "Hi").stdout == "Paris\n"
    assert "member of the blend" in home.run("teardown", "loud-v1", expect=2).stderr
    assert not [path for path in home.path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
