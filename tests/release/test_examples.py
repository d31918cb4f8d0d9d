"""Runs the Python that the docs show, as it stands, on a tiny model. This is what a release promises to keep."""

import subprocess
import sys

import dagster as dg
import pytest

from tests import tiny
from tests.checkpoints.models import write_adapter
from tests.compatibility.driver import Driver
from tests.homes import write_chats
from tests.labelled import WORDS, labelled
from tests.release.test_docs import PAGES, tokens

pytestmark = pytest.mark.slow
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in PAGES
    if (blocks := [token.content for token in tokens(page) if token.info == "python"])
}


def test_every_python_example_runs(installation, monkeypatch, capsys):
    folder = installation.folder
    monkeypatch.chdir(folder)
    for name in ("model", "model-folder"):
        (folder / name).symlink_to(installation.base_model)
    write_adapter(folder / "adapter", installation.base_model, target_modules="all-linear")
    write_chats(folder / "chats.jsonl")
    loose = {"max_kl_divergence": 10, "min_top_token_agreement": 0}
    installation.spec(name="guides", dataset="chats.jsonl", training={"max_steps": 1}, gate=loose).rename(
        "model.yaml"
    )
    url = installation.submit(name="support-bot", arena="support")["url"]
    (folder / "tickets.csv").write_text("\n".join(map(",".join, [("text", "label"), *labelled(60)])))
    encoder = tiny.write_encoder(folder / "encoder", WORDS)
    installation.submit(name="my-classifier", base_model=encoder, dataset="tickets.csv")

    @dg.asset
    def chats_table():
        return []

    ran = {}
    with Driver(folder.parent).gateway() as gateway:
        address = str(gateway.base_url).rstrip("/")
        # The quickstart asks for the model that the Python page makes.
        for page in sorted(EXAMPLES, key=lambda page: page == "quickstart.md"):
            ran[page] = {
                "url": url,
                "GATEWAY": address,
                "our_definitions": lambda: dg.Definitions([chats_table]),
            }
            code = EXAMPLES[page].replace("http://127.0.0.1:8800", address)
            exec(compile(code.replace("/srv/modelyard", str(installation.path)), page, "exec"), ran[page])

    answered = [ran[page]["reply"].model for page in ("endpoints.md", "gateway.md", "quickstart.md")]
    assert answered == ["support-bot-v1", "support-bot-v1", "guides-v2"]
    assert ran["classifiers.md"]["answer"].choices[0].message.content in dict(labelled(60)).values()
    assert "### Instruction" in capsys.readouterr().out
    assert list((folder / "checkpoint").glob("*.gguf"))
    assert (folder / "exported/model.gguf").is_file()
    dg.Definitions.validate_loadable(ran["dagster.md"]["defs"])


@pytest.mark.parametrize("module", ["modelyard.gateway", "modelyard.serving"])
def test_the_servers_start_by_the_names_that_the_docs_show(module):
    assert "--port" in subprocess.check_output([sys.executable, "-m", module, "--help"], text=True)
