import subprocess
import sys

from modelyard.backends.ssh.node import _NOT_ON_NODES


def test_a_node_imports_none_of_the_packages_that_it_need_not_have():
    absent = [name.replace("-", "_") for name in _NOT_ON_NODES] + ["assets", "orchestration", "resources"]
    programs = "modelyard.backends.ssh.agent, modelyard.backends.worker.execution, modelyard.serving.__main__"
    source = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {programs}"
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
