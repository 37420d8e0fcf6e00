"""Whether so much of the lungs is dense that nodules can hide there."""

import numpy as np
from scipy import ndimage

from lungdet.anatomy.segmentation import Segmentation, dilated, eroded, neighbours
from lungdet.records import Event

# Breathing out makes all of the lung denser, so the limit follows its clearest part, within this range.
_DENSE_HU, _OVER_CLEAREST_HU = (-650, -500), 130
_MIN_SHARE = 0.15
_CLOSING_CELLS = 4  # takes in consolidation, which the lung mask lacks


def dense_share(cells: Segmentation) -> float:
    """The share of the lungs that is denser than aerated lung. Vessels and noise do not count, as they are thin."""
    lungs = cells.lungs
    for _ in range(_CLOSING_CELLS):
        lungs = dilated(lungs)
    for _ in range(_CLOSING_CELLS + 1):  # once more, to stay clear of the wall
        lungs = eroded(lungs)
    if not lungs.any():
        return 0.0
    clearest_hu = np.percentile(ndimage.uniform_filter(cells.hu, 3, np.float32)[lungs], 15)
    is_dense = neighbours(cells.hu > np.clip(clearest_hu + _OVER_CLEAREST_HU, *_DENSE_HU)) > 13
    return float(is_dense[lungs].mean())


def check_diffuse_disease(cells: Segmentation, name: str) -> list[Event]:
    """For a scan that shows lungs."""
    if (share := dense_share(cells)) < _MIN_SHARE:
        return []
    message = (
        f"{name} shows abnormal, dense lung in about {share:.0%} of the lungs, as from pneumonia, oedema or "
        "fibrosis. Nodules can hide there, and findings may be patches of that disease. Look at the scan."
    )
    return [Event("diffuse_disease", message, "ok", {"share": round(share, 2)})]
