import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from modelyard.installation.yard import Yard
from modelyard.registry.votes import Ballot, Votes
from orchestration.api import Client, InputError, ModelyardError, Status
from tests.release.conftest import record


def test_importing_it_loads_nothing_heavy():
    heavy = {"dagster", "httpx", "numpy", "pydantic", "sqlalchemy", "torch"}
    script = f"import sys, orchestration.api; print(*{heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_every_method_is_documented():
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    methods = [name for name, _ in inspect.getmembers(Client, inspect.isfunction) if name[0] != "_"]
    assert [name for name in methods if f"`{name}(" not in page] == []


@pytest.mark.xdist_group("release")
@pytest.mark.slow
def test_it_agrees_with_the_command_line_on_a_real_model(deployed, tmp_path):
    installation, id = deployed.installation, deployed.id
    client = Client(installation.path)
    model, printed = client.wait(id), installation.json("status", id)
    assert (model.status, model.url, model.figures) == (Status.DEPLOYED, printed["url"], printed["figures"])
    assert any("adapter: done in" in line for line in client.logs(id, follow=True))

    client.promote(id)
    reply = client.chat("my-model", "Who are you?", temperature=0)
    assert reply
    assert reply == client.chat(id, [{"role": "user", "content": "Who are you?"}], temperature=0)
    with pytest.raises(InputError, match="temperature"):
        client.chat(id, "Hello", temperature=-1)
    assert (client.export(id, tmp_path / "out", "gguf") / "model.gguf").is_file()


def test_the_life_cycle():
    client, yard = Client(), Yard()
    first, second = (record(yard, "deployed", arena="guides", quantization=each).id for each in ("q8", "q4"))
    waiting = record(yard, name="other").id
    Votes(yard.database).add("guides", [Ballot(first, second, "b")] * 5)

    assert [each.id for each in client.submissions("bot")] == [first, second]
    assert [row.id for row in client.leaderboard("guides")] == [second, first]
    assert client.compare(first, second).settings == {"quantization": ["q8", "q4"]}
    assert [client.pin(first).pinned, client.unpin(first).pinned] == [True, False]
    assert [client.promote(first).current, client.promote(second).current] == [first, second]
    assert client.rollback("bot").current == first
    assert [alias.current for alias in client.aliases()] == [first]
    client.unpromote("bot")
    assert client.aliases() == []
    with pytest.raises(InputError, match="asks for none"):
        client.evaluation(first)
    assert client.deactivate(second, "too slow").reason == "too slow"
    assert client.teardown(second).status is Status.TORNDOWN
    with pytest.raises(TimeoutError):
        client.wait(waiting, timeout=0)
    assert client.cancel(waiting).status is Status.CANCELLED
    with pytest.raises(ModelyardError, match="other-v1 is cancelled"):
        client.wait(waiting)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.submit({"name": "a", "base_model": "b", "epoch": 1}), "epoch: no such field"),
        (
            lambda client: client.submit({"name": "a", "base_model": Path("/absent")}),
            "/absent does not exist",
        ),
        (lambda client: client.submit("absent.yaml"), "absent.yaml: cannot be read"),
        (lambda client: client.submit({"sweep": {"training.seed": [1]}}), "Give it to sweep"),
        (lambda client: client.sweep({"name": "a", "base_model": "b"}), "Give it to submit"),
        (lambda client: client.submit({}, until="dataset"), "Choose from: adapter, endpoint"),
        (lambda client: client.status("absent-v1"), "no submission 'absent-v1'"),
    ],
)
def test_wrong_input_is_named_and_creates_nothing(call, message):
    with pytest.raises(InputError, match=message):
        call(Client())
    assert Client().submissions() == []


@pytest.mark.slow
def test_work_in_the_background_is_waited_for_and_a_failure_raises(installation):
    client = Client(installation.path)
    unusable = {"name": "bad", "base_model": installation.base_model, "adapter": installation.base_model}
    [member] = client.sweep(unusable | {"sweep": {"training.seed": [1]}}, wait=False)
    assert member.status is Status.PENDING
    with pytest.raises(ModelyardError, match=r"bad-v1 is failed: .*adapter"):
        client.wait(member.id)
    with pytest.raises(ModelyardError, match="bad-v1 is failed"):
        client.retry("bad-v1")
    assert installation.yard.submissions.get("bad-v1").attempt == 2
