"""A deployment's own S3 resource, and Dagster's storage in PostgreSQL."""

import json

import dagster as dg
import pytest
from dagster_aws.s3 import S3Resource

from modelyard import build_definitions
from modelyard.control import actions
from modelyard.installation.yard import Yard
from orchestration.instance import open_instance
from orchestration.jobs import expire_housekeeping
from orchestration.sensors import clear_outdated_colours
from resources.namespace import Namespace
from tests.records import configure, deployed, pending

pytestmark = pytest.mark.cluster


def test_the_store_and_s3_addresses_use_the_teams_resource(yard, minio, monkeypatch):
    monkeypatch.setenv("TEAM_SECRET", minio.environment["AWS_SECRET_ACCESS_KEY"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint_url)
    store = minio.settings()
    configure(yard, {"store": store})
    bucket = store["url"].split("/")[2]
    minio.client().create_bucket(Bucket=bucket)
    minio.client().put_object(
        Bucket=bucket, Key="chats.jsonl", Body=json.dumps({"prompt": "a", "completion": "b"})
    )
    s3 = S3Resource(
        endpoint_url=minio.endpoint_url,
        aws_access_key_id=minio.environment["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=dg.EnvVar("TEAM_SECRET"),
    )
    defs = build_definitions(key_prefix="ml", datasets={"chats": "chats"}, s3=s3)
    submission = pending(yard, dataset="asset://chats")
    with dg.DagsterInstance.ephemeral() as instance:
        made = dg.AssetMaterialization("chats", metadata={"dagster/uri": f"s3://{bucket}/chats.jsonl"})
        instance.report_runless_asset_event(made)
        instance.add_dynamic_partitions("ml_models", [submission.id])
        defs.resolve_job_def("ml_deploy").execute_in_process(
            instance=instance,
            partition_key=submission.id,
            asset_selection=[dg.AssetKey(["ml", "reward_model"])],
        )
    key = yard.submissions.get(submission.id).sources["asset://chats"]["key"]
    assert f"yard/artifacts/{key}/manifest.json" in minio.objects(store)


def test_colours_are_corrected_and_old_reports_expire_in_postgresql(home_path, postgres):
    home_path.mkdir()
    (home_path / "modelyard.yaml").write_text(json.dumps({"registry": postgres.settings()}))
    yard, names, endpoint = Yard(), Namespace(), dg.AssetKey("endpoint")
    live, gone = deployed(yard), deployed(yard)
    actions.teardown(yard, gone.id, "ann")
    with open_instance(yard) as instance:
        instance.add_dynamic_partitions("models", [live.id, gone.id])
        for each in (live, gone):
            instance.report_runless_asset_event(dg.AssetMaterialization(endpoint, partition=each.id))
            instance.report_runless_asset_event(dg.AssetObservation("votes"))
        clear_outdated_colours(yard, instance, names)
        states = instance.get_status_by_partition(endpoint, [live.id, gone.id], names.partitions)
        assert {id for id, state in states.items() if state} == {live.id}

        expire_housekeeping(instance, names, days=-1)
        assert len(instance.fetch_observations(dg.AssetKey("votes"), limit=9).records) == 1
        assert len(instance.fetch_materializations(endpoint, limit=9).records) == 2
    yard.database.close()
