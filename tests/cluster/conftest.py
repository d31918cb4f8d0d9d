"""One MinIO and one PostgreSQL for a test process. A test may stop them: the next one finds them running."""

import os

import pytest

from tests.cluster.minio import minio_server
from tests.cluster.postgres import postgres_server


@pytest.fixture(scope="session")
def running_minio():
    with minio_server() as server:
        yield server


@pytest.fixture(scope="session")
def running_postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture
def minio(running_minio, monkeypatch):
    """Its keys are in the environment, and nothing of the user's own AWS set-up is."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    unconfigured = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    for name, value in (running_minio.environment | unconfigured).items():
        monkeypatch.setenv(name, value)
    running_minio.start()
    return running_minio


@pytest.fixture
def postgres(running_postgres, monkeypatch):
    """Its password is in the environment."""
    monkeypatch.setenv("PGPASSWORD", running_postgres.environment["PGPASSWORD"])
    running_postgres.start()
    return running_postgres
