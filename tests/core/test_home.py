import os
from pathlib import Path

import pytest

from modelyard import Client
from modelyard.core.errors import InputError
from modelyard.installation.yard import Yard
from tests.records import deployed, store_artifact


@pytest.mark.parametrize("was_used", [False, True])
def test_a_home_that_others_may_enter_shows_them_no_data(home_path, was_used):
    home_path.mkdir()
    home_path.chmod(0o755)
    if was_used:
        Yard().database.close()
        (home_path / "registry.db").chmod(0o644)
        (home_path / "store").mkdir(0o755)
    yard = Yard()
    store_artifact(yard, "dataset-1", holder=deployed(yard))

    modes = {path.name: path.stat().st_mode & 0o77 for path in home_path.iterdir()}
    assert [modes[name] for name in ("registry.db", "registry.db-wal", "store")] == [0, 0, 0]
    assert home_path.stat().st_mode & 0o777 == 0o755, "the folder itself may be used for other things"
    yard.database.close()


@pytest.mark.parametrize("address", ["http://127.0.0.1:8800", "s3://bucket/yard", Path("https://host/yard")])
def test_an_address_is_no_home(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MODELYARD_HOME", os.fspath(address))
    with pytest.raises(InputError, match="must be a folder"):
        Yard()
    assert list(tmp_path.iterdir()) == []


def test_a_home_whose_path_dagster_would_misread_is_refused_before_anything_is_made(tmp_path):
    home = tmp_path / "homes" / "100%20 #1?x=y"
    with pytest.raises(InputError, match="move the folder"):
        Client(home).submit({"name": "bot", "base_model": "org/base"}, wait=False)
    assert not home.parent.exists()
