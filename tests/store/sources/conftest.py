import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from pathlib import Path

import httpx
import pytest

from tests.store.sources.stand_in import StandIn


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client that misses the stand-in fails the test, and reaches nobody."""
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request was about to go to {host}")
        return look_up(host, *arguments, **options)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub and for ModelScope, with an empty cache and no waits between retries."""
    from huggingface_hub import constants, hf_hub_url

    with StandIn() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        assert hf_hub_url("owner/name", "file").startswith(server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_" + "t" * 30)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def minio_url(tmp_path_factory):
    search = os.pathsep.join([os.environ["PATH"], str(Path(__file__).parents[3] / ".servers" / "bin")])
    program = shutil.which("minio", path=search)
    if program is None:
        pytest.skip("S3 sources are NOT TESTED: `minio` is neither on PATH nor in .servers/bin")
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"ROOT_USER": "testkey", "ROOT_PASSWORD": "testsecret"}
    settings |= dict.fromkeys(("UPDATE", "BROWSER", "CALLHOME_ENABLE"), "off")
    command = [program, "server", folder / "data", "--address", address, "--certs-dir", folder / "certs"]
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    with subprocess.Popen([*command, "--quiet"], env=environment) as server:
        try:
            wait_until_ready(f"http://{address}/minio/health/cluster")
            yield f"http://{address}"
        finally:
            server.kill()


def wait_until_ready(url):
    with httpx.Client() as client:
        for _ in range(600):
            try:
                if client.get(url).is_success:
                    return
            except httpx.TransportError:
                pass
            time.sleep(0.1)
    pytest.fail("MinIO did not start")


@pytest.fixture
def bucket(minio_url, monkeypatch):
    import boto3

    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testkey")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testsecret")
    return boto3.Session().resource("s3").create_bucket(Bucket=uuid.uuid4().hex)
