"""Shares a model's context between a prompt and its reply."""

from modelyard.serving.config import GenerationConfig

_SMALLEST_WINDOW = 4096  # lets a request ask for more than the spec's defaults
_LEAST_INPUT = 2048
_SPARE_TOKENS = 1  # llama.cpp ends a reply one token before its context is full


def window_for(defaults: GenerationConfig, context_length: int) -> int:
    """The tokens that an endpoint must hold for a prompt and its reply, however little memory it has."""
    wanted = (defaults.max_input_tokens or _LEAST_INPUT) + defaults.max_output_tokens + _SPARE_TOKENS
    return min(context_length, max(wanted, _SMALLEST_WINDOW))


def input_limit(settings: GenerationConfig, window: int) -> int:
    """The longest prompt. Where both limits do not fit, the reply is still sure of a quarter."""
    for_reply = max(1, min(settings.max_output_tokens, window // 4))
    return min(settings.max_input_tokens or window, window - _SPARE_TOKENS - for_reply)


def output_limit(settings: GenerationConfig, window: int, prompt_tokens: int) -> int:
    """The longest reply: it may have all that the prompt leaves."""
    return min(settings.max_output_tokens, window - _SPARE_TOKENS - prompt_tokens)
