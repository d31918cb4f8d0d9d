import re
from pathlib import Path

import yaml

from modelyard import examples
from modelyard.core.home import Home
from modelyard.datasets.reading import check_files
from modelyard.installation.settings import Settings, load_settings
from modelyard.installation.spec import Spec


def test_what_it_writes_loads_and_changes_no_default(installation):
    written = installation.json("init", "new folder")

    folder = installation.folder / "new folder"
    assert list(written.values()) == ["written"] * 3
    spec = Spec.model_validate(yaml.safe_load((folder / "model.yaml").read_text()))
    report = check_files({"chats": folder / spec.dataset}, spec)
    assert (report.rows, report.bad_rows) == (60, 0)
    assert load_settings(Home(installation.path)).model_dump() == Settings().model_dump()


def test_the_lines_that_are_commented_out_are_valid_too():
    for name, model, field in (("model.yaml", Spec, "sweep"), ("settings.yaml", Settings, "store")):
        text = Path(examples.__file__).with_name(name).read_text()
        loaded = model.model_validate(yaml.safe_load(re.sub(r"(?m)^( *)#(?! \S)", r"\1", text)))
        assert field in loaded.model_fields_set


def test_nothing_is_overwritten(installation):
    own = [installation.folder / "chats.jsonl", installation.path / "modelyard.yaml"]
    for path in own:
        path.write_text("mine")
    assert installation.run("init").stdout.count("Kept") == 2

    own.append(installation.folder / "model.yaml")
    own[-1].write_text("mine")
    assert "Wrote" not in installation.run("init").stdout
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert "chats.jsonl: cannot be written" in installation.run("init", "chats.jsonl", expect=2).stderr
