import pytest
from huggingface_hub import constants

from modelyard.backends.interfaces import hub_credentials
from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import convert
from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.store.sources.models import check_access, outline_model, pin_model
from modelyard.store.sources.remote import PinnedSource


@pytest.fixture
def model(hub, tiny_llama):
    hub.files = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
    return tiny_llama


def outline(tmp_path, address="acme/tiny", name="outline"):
    outline_model(pin_model(address, Trust()), tmp_path / "cache", tmp_path / name, SILENT)
    return tmp_path / name


@pytest.mark.parametrize("with_sums", [True, False])
def test_an_outline_tells_what_the_model_would_without_its_weights(hub, model, tmp_path, with_sums):
    hub.with_sums = with_sums
    folder = outline(tmp_path)
    assert inspect_model(folder, Trust()) == inspect_model(model, Trust())
    assert ChatEncoder.load(folder, ChatFormat()).tokenizer.token_to_id("<|im_end|>") == 2
    kept = sum(path.lstat().st_size for path in tmp_path.glob("*cache/**/*") if path.is_file())
    assert kept < len(hub.files["model.safetensors"]) / 5

    hub.sent.clear()
    assert inspect_model(outline(tmp_path, name="again"), Trust()) == inspect_model(model, Trust())
    assert hub.sent == []


def test_a_gguf_model_is_outlined_from_its_start(hub, tiny_llama, tmp_path, monkeypatch):
    (whole := tmp_path / "whole").mkdir()
    weights = convert(tiny_llama, whole, "none").weights
    hub.files = {weights: (whole / weights).read_bytes()}
    monkeypatch.setattr("modelyard.store.sources.models._GGUF_HEADER_BYTES", 30_000)
    folder = outline(tmp_path)
    assert inspect_model(folder, Trust()) == inspect_model(whole, Trust())
    assert not any((folder / weights).read_bytes()[30_000:])


@pytest.mark.cluster
def test_a_model_in_s3_is_outlined(bucket, tiny_llama, tmp_path):
    for path in tiny_llama.iterdir():
        bucket.put_object(Key=f"tiny/{path.name}", Body=path.read_bytes())
    folder = outline(tmp_path, f"s3://{bucket.name}/tiny")
    assert inspect_model(folder, Trust()) == inspect_model(tiny_llama, Trust())


def test_weights_with_no_header_are_refused(hub, model, tmp_path):
    hub.files["model.safetensors"] = b"version https://git-lfs"
    with pytest.raises(InputError, match=r"model\.safetensors of acme/tiny is not a safetensors file"):
        outline(tmp_path)


def test_access_is_checked_afresh_although_the_outline_is_kept(hub, model, tmp_path):
    outline(tmp_path)
    pinned = pin_model("acme/tiny", Trust())
    hub.faults["model.safetensors"] = 503
    check_access(pinned)
    hub.faults["model.safetensors"] = 403
    with pytest.raises(InputError, match=r"refused \(HTTP 403\).*HF_TOKEN"):
        check_access(pinned)


def test_the_hub_login_is_lent_only_for_a_hub_model(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text("hf_fromTheLogin")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    on_hub, in_s3 = (PinnedSource(address=each, revision="0", files={}) for each in ("a/b", "s3://a/b"))
    assert hub_credentials([in_s3, on_hub]) == {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_fromTheLogin"}
    assert hub_credentials([in_s3]) == {}
