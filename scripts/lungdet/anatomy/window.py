"""The check that a scan shows in a narrow intensity window, which an offset of 100 HU can empty."""

from collections.abc import Sequence

import numpy as np

from lungdet.anatomy.sampling import evenly, take
from lungdet.records import Event

NARROW_HU = 1000
_SIDE = 24
_COLLAPSE = 0.2  # of the least share in a training scan


def sparse_values(volume: np.ndarray) -> np.ndarray:
    """Up to 24 x 24 x 24 evenly spread voxels, as a flat array."""
    return take(volume, [evenly(length, _SIDE) for length in volume.shape]).ravel()


def share_within(values: np.ndarray, window: Sequence[float]) -> float:
    """The share of `values` strictly between the window's two ends."""
    return float(np.mean((values > window[0]) & (values < window[1])))


def check_window(share: float, least_share: float, window_hu: Sequence[float], name: str) -> list[Event]:
    """Degenerate if a scan's `share` in the window is far below the least that a training scan had."""
    if share >= _COLLAPSE * least_share:
        return []
    message = (
        f"{name} has only {share:.1%} of its voxels between {window_hu[0]:g} and {window_hu[1]:g} HU, which is all "
        f"that the network sees. The training scans had {least_share:.0%} or more. Check its rescale slope and "
        "intercept, and its contrast phase."
    )
    return [Event("outside_window", message, "degenerate")]
