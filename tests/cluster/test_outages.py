"""One submission on MinIO and PostgreSQL, each of which is killed under it."""

import json

import pytest

from modelyard.control.cleanup import CHECKPOINT_PREFIX
from modelyard.control.runs import is_abandoned
from tests.homes import wait_until

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("storage")]


def test_s3_and_then_the_database_go_away_and_retry_finishes_the_job(installation, minio, postgres):
    def submission():
        return next(iter(yard.submissions.find()), None)

    def fails_when_killed_under_the_worker(server, *command):
        process = installation.start(*command, "--json")
        wait_until(lambda: process.poll() is not None or installation.processes("modelyard.backends.worker"))
        server.stop()
        answer = json.loads(installation.finish(process, expect=1).stdout)
        wait_until(lambda: not installation.processes())
        server.start()
        assert not any(
            yard.store.find(key) for key in yard.store.all_keys() if key.startswith(CHECKPOINT_PREFIX)
        )
        return answer

    store, registry = minio.settings(compute_logs=True), postgres.settings()
    installation.configure({"store": store, "registry": registry})
    installation.environment["AWS_MAX_ATTEMPTS"] = "2"
    yard = installation.yard

    status = fails_when_killed_under_the_worker(minio, "submit", installation.spec())
    assert status["status"] == "failed"
    assert f"could not reach the store {store['url']}" in status["reason"]

    answer = fails_when_killed_under_the_worker(postgres, "retry", "tiny-v1")
    assert f"The registry at {registry['url']} failed" in answer["error"]

    wait_until(lambda: is_abandoned(yard, submission()))
    assert installation.json("retry", "tiny-v1")["status"] == "deployed"
    checkpoint = yard.store.find(yard.journal.stages("tiny-v1")["quantized_checkpoint"].key)
    assert yard.store.damaged_files(checkpoint) == []
    assert len(postgres.execute(registry["url"], "SELECT run_id FROM runs")) >= 3
    wait_until(lambda: any(key.startswith("yard/logs/") for key in minio.objects(store)))
    written = b"".join(file.read_bytes() for file in installation.path.rglob("*") if file.is_file())
    for secret in (postgres.environment["PGPASSWORD"], minio.environment["AWS_SECRET_ACCESS_KEY"]):
        assert secret.encode() not in written
