import pytest

from modelyard.backends.local.compute import LocalCompute
from modelyard.backends.profiles import LocalComputeProfile
from modelyard.core.errors import ModelyardError
from modelyard.store.sources.remote import PinnedSource
from tests.backends.compute_contract import PIPES, broken_work
from tests.backends.contexts import make_context


def test_the_scratch_folder_is_checked_before_any_input_is_fetched(home_path, tmp_path):
    compute = LocalCompute(LocalComputeProfile(scratch=str(tmp_path / "fast")), make_context(home_path))
    unfetchable = PinnedSource(address="not an address", revision="0", files={})
    with pytest.raises(ModelyardError, match=r"fast/modelyard-\w+ has [\d.]+ GB free"):
        compute.start(broken_work(inputs={"base_model": unfetchable}, disk_bytes=10**17), PIPES)


def test_a_scratch_folder_that_cannot_be_made_is_named_and_does_not_stop_gc(home_path, tmp_path):
    (tmp_path / "file").touch()
    compute = LocalCompute(LocalComputeProfile(scratch=str(tmp_path / "file")), make_context(home_path))
    with pytest.raises(ModelyardError, match=r"Cannot make .*file.*another `scratch`"):
        compute.start(broken_work(), PIPES)
    assert compute.all_keys() == []


def test_a_stopped_worker_leaves_what_a_retry_needs_and_no_half_output(home_path):
    context = make_context(home_path)
    output, resume = (context.home.folder("jobs", "adapter-1", name) for name in ("output", "resume"))
    LocalCompute(LocalComputeProfile(), context).cancel("adapter-1")
    assert (output.exists(), resume.exists()) == (False, True)
