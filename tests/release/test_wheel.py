"""The built wheel, in a venv of its own that borrows this one's dependencies but cannot see the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import httpx
import pytest
import yaml

from modelyard.core.documents import overlay
from tests import homes as harness
from tests.end_to_end.looking import commands_in
from tests.release.conftest import add_rival_packages

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wheel")]
ROOT = Path(__file__).parents[2]
PACKAGES = ("modelyard", "orchestration", "assets", "resources")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=harness.PATIENCE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of its own, so that what earlier builds left in the checkout cannot make up for a missing rule."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init"], ["add", "."], ["commit", "--message", "Add all"]):
        run(*git, *command, env={"PATH": os.environ["PATH"]})  # free of the user's hooks and signing
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", folder, f"git+{source.as_uri()}")
    return next(folder.glob("*.whl"))


@pytest.fixture
def installed(wheel, tmp_path, monkeypatch):
    """The venv's `bin`. The harness runs its `modelyard`."""
    folder = tmp_path / "venv"
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    monkeypatch.delenv("PYTHONPATH", raising=False)  # or pip could take a checkout there for the install
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        wheel,
    )
    # A folder that a .pth file names is searched, but its own .pth files, such as an editable install's, are not.
    next(folder.glob("lib/*/site-packages")).joinpath("dependencies.pth").write_text(
        "\n".join(site.getsitepackages())
    )
    monkeypatch.setattr(harness, "COMMAND", str(folder / "bin/modelyard"))
    return folder / "bin"


def test_it_holds_every_file_of_the_packages_and_nothing_else(source, wheel):
    files = (path for name in PACKAGES for path in (source / name).rglob("*") if path.is_file())
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {path.relative_to(source).as_posix() for path in files}
    assert {"modelyard/py.typed", "orchestration/py.typed", "orchestration/dagster.yaml"} <= shipped


def test_the_quickstart_works_from_a_folder_whose_packages_have_our_names(installed, installation):
    add_rival_packages(installation.folder)
    where = run(installed / "python", "-P", "-c", "import assets; print(assets.__file__)", cwd=ROOT)
    assert Path(where).is_relative_to(installed.parent)

    installation.run("init")
    spec = installation.folder / "model.yaml"
    smaller = harness.QUICK_CHECKS | {"base_model": str(installation.base_model)}
    spec.write_text(yaml.safe_dump(overlay(yaml.safe_load(spec.read_text()), smaller)))
    *commands, down = commands_in("quickstart.md")
    printed = {command[0]: installation.run(*command).stdout for command in commands}
    assert printed["chat"].strip()
    assert "my-model-v3" in printed["leaderboard"]

    addresses = installation.up()
    id = installation.json("submit", spec, "--no-wait")["id"]
    assert installation.wait_for(id, "deployed").launcher == "sensor"

    with httpx.Client(trust_env=False, timeout=harness.PATIENCE) as client:
        assert client.get(f"{addresses['gateway']}/static/main.js").status_code == 200
        chat = {"model": id, "messages": [{"role": "user", "content": "Hello"}]}
        assert client.post(f"{addresses['gateway']}/v1/chat/completions", json=chat).json()["choices"]
    verdicts = {finding["part"]: finding["verdict"] for finding in installation.json("doctor")}
    assert verdicts["services"] == verdicts["serving local"] == "ok"

    for process in installation.processes("orchestration.services"):
        process.kill()
    assert "Stopped: supervisor. Run `modelyard up`" in installation.run("doctor", expect=1).stdout
    installation.run(*down)
