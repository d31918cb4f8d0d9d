"""The few statistics that the reports need."""

import math
from collections.abc import Sequence

_Z_95 = 1.959963984540054


def percentile(values: Sequence[float], percent: float) -> float:
    """Interpolates between the two nearest values, as NumPy does by default."""
    ordered = sorted(values)
    rank = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(rank)], ordered[math.ceil(rank)]
    return low + (high - low) * (rank - math.floor(rank))


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. Ties only lower the variance, so with half wins it errs on the wide side."""
    weight = _Z_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    reach = _Z_95 * math.sqrt((share * (1 - share) + weight / 4) / count) / (1 + weight)
    return max(0.0, min(share, centre - reach)), min(1.0, max(share, centre + reach))
