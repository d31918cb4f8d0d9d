import gzip
import os

import pytest

from modelyard.store.config import StoreSettings
from tests.backends.contexts import make_context
from tests.cluster.kubernetes.cluster import CHECKOUT, Namespace, one_node_cluster
from tests.cluster.kubernetes.node import ADDRESS
from tests.cluster.minio import minio_server
from tests.cluster.postgres import postgres_server

KSERVE_SCHEMA = CHECKOUT.parent / "shared" / "cluster" / "inferenceservice-crd.yaml.gz"


@pytest.fixture(scope="package")
def cluster():
    """All tests of this package share one `xdist_group`, so it starts once."""
    with one_node_cluster() as cluster, cluster.network.entered(), pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)
        if KSERVE_SCHEMA.exists():  # early, since the garbage collector takes a while to learn of a new kind
            cluster.kubectl(
                "create", "--filename", "-", input=gzip.decompress(KSERVE_SCHEMA.read_bytes()).decode()
            )
        yield cluster


@pytest.fixture(scope="package")
def running_minio(cluster):
    with minio_server(ADDRESS) as server:
        yield server


@pytest.fixture(scope="package")
def running_postgres(cluster):
    with postgres_server(ADDRESS) as server:
        yield server


@pytest.fixture
def namespace(cluster, minio):
    namespace = Namespace(cluster, minio.environment)
    yield namespace
    cluster.kubectl("delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture
def context(home_path, minio):
    return make_context(home_path, StoreSettings(**minio.settings()))
