"""Whether so much of the lungs is dense that nodules can hide there."""

from lungdet.anatomy.segmentation import Segmentation, dilated, eroded, neighbours
from lungdet.records import Event

_DENSE_HU = -650
_MIN_SHARE = 0.15
_CLOSING_CELLS = 4  # takes in consolidation, which the lung mask lacks


def dense_share(cells: Segmentation) -> float:
    """The share of the lungs that is denser than aerated lung. Vessels and noise do not count, as they are thin."""
    lungs = cells.lungs
    for _ in range(_CLOSING_CELLS):
        lungs = dilated(lungs)
    for _ in range(_CLOSING_CELLS + 1):  # once more, to stay clear of the wall
        lungs = eroded(lungs)
    is_dense = neighbours(cells.hu > _DENSE_HU) > 13
    return float(is_dense[lungs].sum() / max(lungs.sum(), 1))


def check_diffuse_disease(cells: Segmentation, name: str) -> list[Event]:
    """For a scan that shows lungs."""
    if (share := dense_share(cells)) < _MIN_SHARE:
        return []
    message = (
        f"{name} shows abnormal, dense lung in about {share:.0%} of the lungs, as from pneumonia, oedema, fibrosis or "
        "breathing out. Nodules can hide there, and findings may be patches of that disease. Look at the scan."
    )
    return [Event("diffuse_disease", message, "ok", {"share": round(share, 2)})]
