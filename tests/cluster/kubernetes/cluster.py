"""The one-node cluster, as tests see it."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.cluster.kubernetes import node, sandbox
from tests.cluster.kubernetes.image import IMAGE
from tests.cluster.networks import Network
from tests.cluster.servers import program

CHECKOUT = Path(__file__).parents[3]


class Cluster:
    def __init__(self, folder, pid):
        self.folder, self.network = folder, Network(pid)

    def kubectl(self, *arguments, input=None):
        """Run kubectl as the cluster's administrator."""
        result = subprocess.run(
            [program("kubectl"), *map(str, arguments)],
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
            env={"KUBECONFIG": str(self.folder / "admin.json"), "HOME": str(self.folder)},
        )
        assert result.returncode == 0, result.stderr
        return result.stdout


class Namespace:
    """A new namespace. modelyard acts in it with the rights of deploy/rbac.yaml and no others."""

    def __init__(self, cluster, store_keys):
        self._cluster = cluster
        self.name = f"test-{secrets.token_hex(4)}"
        self.kubeconfig = cluster.folder / f"{self.name}.json"
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}},
            {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "store"}, "stringData": store_keys},
        )
        self.kubectl("create", "--filename", CHECKOUT / "deploy" / "rbac.yaml")
        self.kubeconfig.write_text(
            node.kubeconfig(cluster.folder, self.kubectl("create", "token", "modelyard"))
        )

    def kubectl(self, *arguments, input=None):
        return self._cluster.kubectl("--namespace", self.name, *arguments, input=input)

    def apply(self, *manifests):
        self.kubectl("create", "--filename", "-", input="".join(map(json.dumps, manifests)))

    def objects(self, kinds="pods,jobs,deployments,replicasets,services,secrets"):
        found = json.loads(self.kubectl("get", kinds, "--output", "json"))["items"]
        return [each for each in found if each["metadata"]["name"] != "store"]

    def profile(self, *, volumes=(), **fields):
        """The fields of a profile whose pods run this checkout with this interpreter."""
        folders = sorted({"/usr", sys.base_prefix, sys.prefix, str(CHECKOUT)})
        return {
            "kind": "kubernetes",
            "namespace": self.name,
            "kubeconfig": str(self.kubeconfig),
            "image": IMAGE,
            "image_pull_policy": "Never",
            "python": sys.executable,
            "cpus": 0.1,
            "environment": {"PYTHONPATH": str(CHECKOUT)},
            "secrets": ["store"],
            "volumes": [*map(mounted, folders), *volumes],
        } | fields

    def program(self, script):
        """Fields for a profile whose pods run a shell script in place of modelyard."""
        path = self._cluster.folder / f"program-{secrets.token_hex(4)}"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return {"python": str(path), "volumes": [mounted(path)]}


def mounted(path):
    return {"path": str(path), "source": {"hostPath": {"path": str(path)}}, "read_only": True}


@contextmanager
def one_node_cluster():
    search_path = os.pathsep.join(dict.fromkeys(str(Path(program(name)).parent) for name in node.PROGRAMS))
    missing = None if node.CNI_PLUGINS.is_dir() else f"{node.CNI_PLUGINS} is missing"
    if reason := sandbox.obstacle() or missing:
        pytest.skip(f"KUBERNETES IS NOT TESTED on this machine: {reason}")
    folder = Path(tempfile.mkdtemp(prefix="kubernetes-"))
    with subprocess.Popen(
        [sys.executable, "-m", sandbox.__name__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=CHECKOUT,
        env={"PATH": search_path},
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == b"ready\n", "the cluster did not start"
        yield Cluster(folder, psutil.Process(process.pid).children()[0].pid)
