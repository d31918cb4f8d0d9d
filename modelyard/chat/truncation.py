"""Cuts examples to a length without leaving them nothing to learn."""

from collections.abc import Sequence

from modelyard.chat.encoder import Example


def fit_together(examples: Sequence[Example], max_length: int) -> list[Example]:
    """Cuts the end of the replies to one prompt, such as a chosen and a rejected one. All keep the same prompt.

    A reply that is cut gets no end token, which would teach the model to stop mid-sentence. Only a prompt that
    leaves its reply less than a quarter of the length is cut too. It loses its middle: its start has the start
    token and the system prompt, and its end has the question.
    """
    if max_length < 2:
        raise ValueError(f"max_length must leave room for a token and its label, got {max_length}")
    longest = max(len(example.ids) for example in examples)
    if longest <= max_length:
        return list(examples)
    prompt = min(example.trained.index(True) if any(example.trained) else 0 for example in examples)
    reserved = min(longest - prompt, max(1, max_length // 4))
    kept = min(prompt, max_length - reserved)
    head = (kept + 2) // 4
    resume = head + prompt - kept

    fitted = []
    for example in examples:
        ids = (example.ids[:head] + example.ids[resume:])[:max_length]
        trained = (example.trained[:head] + example.trained[resume:])[:max_length]
        # What follows the last label is computed for nothing.
        end = len(trained) - (trained[::-1].index(True) if any(trained) else 0)
        fitted.append(Example(ids[:end], trained[:end]))
    return fitted
