import shutil

import pytest

from modelyard.control import actions
from modelyard.control.cleanup import collect_garbage
from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.core.reporting import SILENT, Reporter
from modelyard.installation.yard import Yard
from orchestration.backup import back_up
from tests.end_to_end.looking import reply, runs
from tests.orchestration.cli.test_arena import modelyard  # noqa: F401
from tests.records import configure, deployed, status_of, store_artifact


class Meanwhile(Reporter):
    def __init__(self, action):
        self.info = lambda _: action()


def test_a_backup_is_of_one_moment_whatever_is_torn_down_meanwhile(yard, tmp_path):
    model = deployed(yard)
    keys = ["adapter-1", "quantized_checkpoint-1"]
    for key in keys:
        store_artifact(yard, key, holder=model)

    made = back_up(yard, tmp_path / "backup", Meanwhile(lambda: actions.teardown(yard, model.id, "test")))

    copy = Yard(Home(tmp_path / "backup"))
    assert (made.artifacts, status_of(copy, model), copy.store.all_keys()) == (2, "deployed", keys)
    assert {file.stat().st_nlink for file in copy.home.root.glob("store/*/*/weights")} == {1}
    assert list(collect_garbage(yard).deleted) == keys[1:]
    copy.database.close()


def test_a_backup_that_fails_leaves_nothing_and_none_is_overwritten(yard, tmp_path):
    store_artifact(yard, "adapter-1", holder=deployed(yard))
    with pytest.raises(ZeroDivisionError):
        back_up(yard, tmp_path / "backup", Meanwhile(lambda: 1 / 0))
    back_up(yard, tmp_path / "backup", SILENT)

    with pytest.raises(InputError, match="not empty"):
        back_up(yard, tmp_path / "backup", SILENT)
    with pytest.raises(InputError, match="inside the home"):
        back_up(yard, yard.home.root / "store" / "backup", SILENT)


@pytest.mark.slow
def test_a_restored_home_serves_and_has_its_history(installation, tmp_path):
    live = installation.submit()
    installation.run("promote", live["id"])
    before = reply(live["url"], live["id"])
    installation.run("backup", tmp_path / "backup")

    installation.run("down")
    installation.yard.database.close()
    shutil.rmtree(installation.path)
    shutil.copytree(tmp_path / "backup", installation.path)

    assert [alias["current"] for alias in installation.json("aliases")] == [live["id"]]
    assert reply(installation.json("redeploy", live["id"])["url"], live["id"]) == before
    assert len(runs(installation, "deploy")) == 1


def test_a_backup_has_the_users_own_files_and_names_those_outside_the_home(yard, tmp_path, modelyard):  # noqa: F811
    own = ["router.py", "lib/rules.json", "prompts.txt", "models/toxic/config.json", "jobs/score.py"]
    working = ["models/downloaded/weights", "endpoints/bot-v1.1.live/process.json"]
    for name in [*own, *working]:
        (yard.home.root / name).parent.mkdir(parents=True, exist_ok=True)
        (yard.home.root / name).write_text(name)
    (tmp_path / "far.py").touch()
    settings = {
        "functions": {"router": {"function": "router.py:route"}, "far": {"function": f"{tmp_path}/far.py:f"}},
        "scorers": {"mine": {"function": "jobs/score.py:score"}},
        "classifier": {"model": "models/toxic"},
    }
    configure(yard, settings)
    (copy := tmp_path / "backup").mkdir(mode=0o755)

    told = modelyard("backup", copy)

    assert [name for name in [*own, *working] if (copy / name).exists()] == own
    assert (copy / "router.py").read_text() == "router.py"
    assert "far.py is outside the home" in " ".join(told.err.split())
    assert copy.stat().st_mode & 0o077 == 0
