from hypothesis import given
from hypothesis import strategies as st

from modelyard.serving.config import GenerationConfig, input_limit, output_limit, window_for

lengths = st.integers(1, 20_000)


@given(lengths, lengths, st.integers(8, 40_000))
def test_limits_fit_the_context_and_shrink_only_when_they_must(longest_in, longest_out, context):
    settings = GenerationConfig(max_input_tokens=longest_in, max_output_tokens=longest_out)
    window = window_for(settings, context)
    prompt = input_limit(settings, window)
    reply = output_limit(settings, window, prompt)
    assert min(prompt, reply) >= 1
    assert prompt + reply < window <= context
    if longest_in + longest_out < context:
        assert (prompt, reply) == (longest_in, longest_out)


def test_a_short_prompt_leaves_a_short_context_to_the_reply():
    assert input_limit(GenerationConfig(), 1024) == 767
    assert output_limit(GenerationConfig(), 1024, prompt_tokens=30) == 512
