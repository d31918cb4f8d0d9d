"""Compares next-token distributions of which only the most likely tokens are known."""

import math
from collections.abc import Mapping

Prediction = Mapping[int, float]
"""The log-probabilities of the most likely next tokens."""

COMPARED_TOKENS = 100
REPORTED_TOKENS = 160
"""Engines are asked for more, so that nearly all of the reference's tokens are among theirs."""
_NEGLIGIBLE = 1e-7


def kl_divergence(reference: Prediction, engine: Prediction) -> float:
    """KL(reference || engine), over the reference's tokens and one class for all the rest.

    A token that the engine did not report gets the share of the engine's remainder that it has of the
    reference's, but no more than the last token that was reported.
    """
    p = {token: math.exp(value) for token, value in reference.items()}
    q = {token: math.exp(value) for token, value in engine.items()}
    unreported_p = 1 - sum(share for token, share in p.items() if token in q)
    ratio = max(1 - sum(q.values()), _NEGLIGIBLE) / max(unreported_p, _NEGLIGIBLE)
    ceiling = min(q.values(), default=0)
    pairs = [(share, q.get(token, min(share * ratio, ceiling))) for token, share in p.items()]
    rest = max(1 - sum(p.values()), _NEGLIGIBLE), max(1 - sum(share for _, share in pairs), _NEGLIGIBLE)
    return max(0, sum(a * math.log(a / max(b, 1e-30)) for a, b in [*pairs, rest] if a))


def same_top_token(reference: Prediction, engine: Prediction) -> bool:
    return max(reference, key=reference.__getitem__) == max(engine, key=engine.__getitem__, default=None)
