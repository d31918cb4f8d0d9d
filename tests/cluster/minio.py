"""A real S3 server."""

import secrets
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import boto3
import httpx

from tests.cluster.servers import Server, free_port, program


class Minio(Server):
    def __init__(self, folder, address):
        listen = f"{address}:{free_port(address)}"
        self.folder = folder / "data"
        self.endpoint_url = f"http://{listen}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "modelyard-tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        super().__init__(
            [program("minio"), "server", self.folder, "--address", listen, "--certs-dir", folder / "certs"],
            folder / "minio.log",
            self._answers,
            env={
                "HOME": str(folder),
                "MINIO_ROOT_USER": self.environment["AWS_ACCESS_KEY_ID"],
                "MINIO_ROOT_PASSWORD": self.environment["AWS_SECRET_ACCESS_KEY"],
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
                "MINIO_CALLHOME_ENABLE": "off",
            },
        )

    def settings(self, **fields):
        """A `store` block with a new bucket, which does not exist yet. Its users need `environment`."""
        return {"url": f"s3://test-{secrets.token_hex(6)}/yard", "endpoint_url": self.endpoint_url, **fields}

    def client(self):
        return boto3.Session().client(
            "s3",
            endpoint_url=self.endpoint_url,
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
        )

    def objects(self, settings):
        """The key of everything in the bucket of a `store` block."""
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=settings["url"].split("/")[2])
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def _answers(self):
        with suppress(httpx.TransportError):
            health = f"{self.endpoint_url}/minio/health/cluster"
            return httpx.get(health, trust_env=False, verify=False).is_success
        return False


@contextmanager
def minio_server(address="127.0.0.1"):
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        server = Minio(Path(folder), address)
        try:
            server.start()
            yield server
        finally:
            server.stop()
