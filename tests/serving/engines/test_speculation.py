import pytest

from tests.programs import installed
from tests.serving.running import running

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("program", [None, pytest.param("bin/llama-server", marks=pytest.mark.cluster)])
def test_speculation_changes_no_greedy_reply_and_gives_no_false_logprobs(checkpoint, tmp_path, program):
    programs = {"llama_server": installed(program)} if program else {}
    settings = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    with running(tmp_path, checkpoint, programs=programs) as endpoint:
        expected = endpoint.texts(**settings)
    (tmp_path / "address").unlink()
    with running(tmp_path, checkpoint, programs=programs, speculate=True) as endpoint:
        # The later ones are drafted from the first.
        assert [endpoint.texts(**settings) for _ in range(3)] == [expected] * 3
        refusal = endpoint.chat(logprobs=True)
        assert "ngram" in " ".join(endpoint.engine.cmdline())
    assert (refusal.status_code, "speculate" in refusal.text) == (400, True)
