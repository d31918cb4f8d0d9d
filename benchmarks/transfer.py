"""Times the S3 store, with its sums, manifest and cache, against bare boto3 on the same files.

python -m benchmarks.transfer     # starts a MinIO on loopback; `make test-cluster` installs it
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boto3.s3.transfer import TransferConfig, create_transfer_manager

from modelyard.store.config import StoreSettings
from modelyard.store.opening import open_store
from tests.cluster.minio import minio_server

Seconds = dict[tuple[str, str], list[float]]


@contextmanager
def timed(seconds: Seconds, who: str, direction: str) -> Iterator[None]:
    os.sync()  # so that neither pays for the other's writes
    began = time.perf_counter()
    yield
    seconds[who, direction].append(time.perf_counter() - began)


def with_boto3(client: Any, bucket: str, source: Path, work: Path, seconds: Seconds) -> None:
    """Its defaults, with all the files under way at once."""
    with create_transfer_manager(client, TransferConfig()) as manager:
        names = [file.name for file in source.iterdir()]
        with timed(seconds, "boto3", "upload"):
            for transfer in [manager.upload(str(source / name), bucket, name) for name in names]:
                transfer.result()
        with timed(seconds, "boto3", "download"):
            for transfer in [manager.download(bucket, name, str(work / name)) for name in names]:
                transfer.result()
    client.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": name} for name in names]})


def with_store(settings: StoreSettings, source: Path, work: Path, seconds: Seconds) -> None:
    writer, reader = (open_store(settings, work / machine) for machine in ("writer", "reader"))
    for store in (writer, reader):
        store.claim("benchmark")  # it connects, as the peer already has
    folder = shutil.copytree(source, work / "output", copy_function=os.link)
    with timed(seconds, "modelyard", "upload"):
        manifest = writer.publish("model", folder, {})
    with timed(seconds, "modelyard", "download"):
        reader.open(manifest)
    writer.erase("model", writer.withdraw("model"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512)
    parser.add_argument("--files", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    seconds: Seconds = defaultdict(list)
    with minio_server() as minio, tempfile.TemporaryDirectory() as temporary:
        os.environ.update(minio.environment)
        settings, client = StoreSettings(**minio.settings()), minio.client()
        client.create_bucket(Bucket=settings.bucket)
        source, work = Path(temporary, "source"), Path(temporary, "work")
        source.mkdir()
        for number in range(options.files):
            (source / f"shard-{number}").write_bytes(os.urandom(options.megabytes * 10**6 // options.files))
        for _ in range(options.rounds):
            work.mkdir()
            with_boto3(client, settings.bucket, source, work, seconds)
            with_store(settings, source, work, seconds)
            shutil.rmtree(work)
    print(f"{options.megabytes} MB in {options.files} files, median of {options.rounds} rounds")
    for direction in ("upload", "download"):
        ours, bare = (
            options.megabytes / statistics.median(seconds[who, direction]) for who in ("modelyard", "boto3")
        )
        print(f"{direction:<9} modelyard {ours:5.0f} MB/s   boto3 {bare:5.0f} MB/s   ratio {ours / bare:.2f}")


if __name__ == "__main__":
    main()
