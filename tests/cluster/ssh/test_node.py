"""Reaching a node, and what is said when that fails."""

import re
import shlex
import venv

import pytest

from modelyard.backends.interfaces import UnreachableError
from modelyard.backends.ssh.backend import SshCompute
from modelyard.backends.ssh.config import SshComputeProfile
from modelyard.core.errors import ModelyardError, TransientError
from tests.backends.compute_contract import PIPES, broken_work, outcome_of
from tests.backends.local.stand_ins import write_program
from tests.cluster.sshd import make_key
from tests.homes import write_chats

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ssh")]


@pytest.fixture
def refusal(sshd, context):
    def refusal(**fields):
        compute = SshCompute(SshComputeProfile(**sshd.profile(**fields)), context)
        with pytest.raises(ModelyardError) as caught:
            compute.start(broken_work(), PIPES)
        assert not isinstance(caught.value, TransientError)
        with pytest.raises(UnreachableError):  # which `gc` and the reconciler pass over
            compute.all_keys()
        return str(caught.value)

    return refusal


def test_nothing_is_sent_to_a_host_whose_key_is_unknown_or_changed(sshd, refusal, tmp_path):
    known, folder = tmp_path / '100% "known" hosts', tmp_path / "node"
    known.touch()
    assert "is not known" in refusal(known_hosts_file=str(known), folder=str(folder))
    known.write_text(f"[127.0.0.1]:{sshd.relay.port} {make_key(tmp_path / 'other')}")
    assert "has changed" in refusal(known_hosts_file=str(known), folder=str(folder))
    assert not folder.exists()


def test_a_key_that_the_node_does_not_know_is_refused(refusal, tmp_path):
    make_key(tmp_path / "other")
    assert "accepted none of your keys" in refusal(identity_file=str(tmp_path / "other"))


def test_a_missing_interpreter_or_configuration_is_named(refusal):
    assert "cannot run with /no/such python" in refusal(python="/no/such python")
    assert "Fix the SSH configuration" in refusal(config_file="missing")


def test_an_interpreter_that_lacks_packages_is_left_alone_and_the_fix_keeps_its_torch(refusal, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (packages,) = (tmp_path / "bare").glob("lib/*/site-packages")
    (torch := packages / "torch-2.14.0+cu130.dist-info").mkdir()
    (torch / "METADATA").write_text("Name: torch\nVersion: 2.14.0+cu130\n")
    fix = shlex.split(refusal(python=str(tmp_path / "bare/bin/python")).rpartition("keeps its torch: ")[2])
    assert fix[:4] == [str(tmp_path / "bare/bin/python"), "-m", "pip", "install"]
    assert [word for word in fix if word.startswith("torch")] == ["torch==2.14.0+cu130"]
    assert any(word.startswith("trl") for word in fix)
    assert list(packages.iterdir()) == [torch]


def test_a_library_of_an_untested_version_stops_new_jobs_and_nothing_else(sshd, installation, tmp_path):
    (trl := tmp_path / "trl-0.9.6.dist-info").mkdir()
    (trl / "METADATA").write_text("Name: trl\nVersion: 0.9.6\n")
    write_program(tmp_path / "python", f'PYTHONPATH={tmp_path} exec {sshd.profile()["python"]} "$@"')
    profile = sshd.profile(python=str(tmp_path / "python"))
    installation.configure({"compute": {"default": "box", "profiles": {"box": profile}}})
    failed = installation.submit(dataset=write_chats(tmp_path / "chats.jsonl"), expect=1)
    assert re.search(r"has trl 0\.9\.6, .* pip install 'trl<.*' torch==", failed["reason"])
    assert installation.yard.compute("box").all_keys() == []


def test_a_node_that_never_answered_is_not_waited_for(sshd, context):
    with sshd.relay.outage(), pytest.raises(UnreachableError, match="cannot be reached"):
        SshCompute(SshComputeProfile(**sshd.profile()), context).start(broken_work(), PIPES)


def test_work_runs_in_the_named_container(sshd, context, refusal):
    """No Docker engine runs here. The stand-in checks its arguments, and greets as a login script might."""
    write_program(
        sshd.folder / "bin" / "docker",
        '[ "$1 $2 $3" = "exec -i trainer" ] || { echo "No such container: $3" >&2; exit 1; }\n'
        'shift 3; printf "Welcome!"; touch "$HOME/entered"; exec "$@"',
    )
    assert "No such container: other" in refusal(container="other")
    compute = SshCompute(SshComputeProfile(**sshd.profile(container="trainer", folder="~/short")), context)
    compute.start(work := broken_work(), PIPES)
    assert "nonsense" in outcome_of(compute, work.key).message
    assert (sshd.folder / "entered").exists()
    assert (sshd.folder / "short" / context.id).is_dir()
    assert (sshd.folder / "short").stat().st_mode & 0o777 == 0o700
