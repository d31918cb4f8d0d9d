import pytest

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import convert
from tests import tiny
from tests.serving.running import running


@pytest.fixture(scope="session")
def checkpoint(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    convert(tiny_llama, folder, "none")
    return folder


@pytest.fixture(scope="session")
def encoder(checkpoint):
    return ChatEncoder.load(checkpoint)


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    return tiny.write_model(folder, head="SequenceClassification", num_labels=1, pad_token_id=None, seed=1)


@pytest.fixture(scope="package")
def endpoint(checkpoint, tmp_path_factory):
    with running(tmp_path_factory.mktemp("endpoint"), checkpoint) as endpoint:
        yield endpoint
