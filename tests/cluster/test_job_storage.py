import pytest

from modelyard.backends.kubernetes.compute import KubernetesCompute
from modelyard.backends.kubernetes.config import KubernetesComputeProfile
from modelyard.backends.kubernetes.job_storage import JobStorage, stored_keys
from modelyard.store.bucket import Bucket
from modelyard.store.config import StoreSettings
from modelyard.store.manifest import files_in
from tests.backends.contexts import make_context

pytestmark = pytest.mark.cluster


def test_a_new_pod_gets_the_last_whole_state_or_none(minio, tmp_path):
    store, working = StoreSettings(**minio.settings()), tmp_path / "working"
    bucket = Bucket(store, "jobs")
    bucket.put("adapter-10/resume.json", b"a neighbour's")

    def restored(name):
        (tmp_path / name).mkdir()
        JobStorage(store, "adapter-1").restore(tmp_path / name)
        return {name: path.read_text() for name, path in files_in(tmp_path / name).items()}

    storage = JobStorage(store, "adapter-1")
    (working / "checkpoint-1").mkdir(parents=True)
    for name in ("checkpoint-1/weights", "events"):
        (working / name).write_text("first")
    storage.save(working)
    (working / "checkpoint-1").rename(working / "checkpoint-2")
    (working / "events").write_text("second")
    storage.save(working)
    assert restored("whole") == {"checkpoint-2/weights": "first", "events": "second"}
    assert len(bucket.objects("adapter-1/resume")) == 2

    bucket.delete(["adapter-1/resume/events"])
    assert restored("damaged") == {}

    storage.clear()
    assert stored_keys(store) == ["adapter-10"]


def test_a_stop_reaches_the_pod_and_its_upload_is_stored_under_another_key(minio, tmp_path):
    context = make_context(tmp_path / "home", StoreSettings(**minio.settings()))
    compute = KubernetesCompute(KubernetesComputeProfile(kind="kubernetes", image="yard:1"), context)
    store, pod, request = (
        context.folders.store,
        JobStorage(context.store_settings, "adapter-1"),
        tmp_path / "stop",
    )
    compute.stop("adapter-1")
    pod.withdraw_stop()
    pod.relay_stop(request)
    assert not request.exists()
    compute.stop("adapter-1")
    pod.relay_stop(request)
    assert request.exists()

    (output := tmp_path / "output").mkdir()
    (output / "weights").write_text("half")
    pod.put_build(store.stage("adapter-1", output, {}))
    published = compute.publish("adapter-1", {"stopped": True}, stored_as="adapter-2")
    assert (store.all_keys(), store.read(published, "weights")) == (["adapter-2"], b"half")
