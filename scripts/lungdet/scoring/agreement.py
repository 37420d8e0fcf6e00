"""How the findings' outlines agree with the reference's: Dice, and Bland-Altman statistics of volume."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lungdet.geometry import grid_corners, shifted_affine, to_indices
from lungdet.measurement.outlines import outline_on_grid, volume_mm3
from lungdet.records import Outline
from lungdet.scoring.bootstrap import Bootstrap
from lungdet.scoring.matching import Match

_LIMIT = 1.96  # standard deviations, which hold 95% of normally distributed differences


@dataclass(frozen=True)
class OutlinePair:
    """A reference nodule and the finding that hit it, both with an outline."""

    scan_id: str
    nodule: int  # its index in outcomes.csv, from 0
    finding: int  # its number in findings.csv, from 1
    dice: float
    reference_mm3: float
    volume_mm3: float
    trained_on: bool  # the measurement weights have seen its patient

    @property
    def mean_mm3(self) -> float:
        """Of the two volumes: the x axis of a Bland-Altman plot."""
        return (self.volume_mm3 + self.reference_mm3) / 2

    @property
    def difference_mm3(self) -> float:
        """Measured minus reference."""
        return self.volume_mm3 - self.reference_mm3

    @property
    def difference_percent(self) -> float:
        """In percent of the mean of the two volumes, not of the reference."""
        return 100 * self.difference_mm3 / self.mean_mm3


def dice(outline: Outline, reference: Outline) -> float:
    """On the reference's grid, which is extended to hold all of `outline`."""
    truth = reference.fraction > 0.5
    reach = to_indices(grid_corners(outline.fraction.shape, outline.affine, 0.5), reference.affine)
    low = np.minimum(np.floor(reach.min(axis=0)), 0).astype(int)
    high = np.maximum(np.ceil(reach.max(axis=0)).astype(int) + 1, truth.shape)
    truth = np.pad(truth, np.column_stack([-low, high - truth.shape]))
    region, inside = outline_on_grid(outline, truth.shape, shifted_affine(reference.affine, low))
    return float(2 * (truth[region] & inside).sum() / max(truth.sum() + inside.sum(), 1))


def outline_agreement(
    matches: Sequence[Match], bootstrap: Bootstrap, trained_on: Collection[str]
) -> tuple[dict[str, Any] | None, list[OutlinePair]]:
    """The figures for metrics.json, or None if one side has nothing to compare. `trained_on` holds scan ids."""
    has_reference = any(outline is not None for match in matches for outline in match.case.outlines)
    if not has_reference or not any(match.result.measurements for match in matches):
        return None, []
    left_out = dict.fromkeys(("without_reference", "not_found", "without_outline"), 0)
    by_scan: list[list[OutlinePair]] = []
    for match in matches:
        scan_id, measurements = match.case.source.scan_id, match.result.measurements
        by_scan.append([])
        for nodule, hit in enumerate(match.fitting(count=len(measurements)).tolist()):
            reference = match.case.outline(nodule)
            if reference is None or not reference.fraction.any():
                left_out["without_reference"] += 1
            elif not 0 <= hit < len(measurements):
                left_out["not_found"] += 1
            elif (outline := measurements[hit].outline) is None or (volume := measurements[hit].volume_mm3) is None:
                left_out["without_outline"] += 1
            else:
                figures = dice(outline, reference), volume_mm3(reference), float(volume)
                by_scan[-1].append(OutlinePair(scan_id, nodule, hit + 1, *figures, scan_id in trained_on))

    pairs = [pair for own in by_scan for pair in own]
    mean = bootstrap.ratio([sum(pair.dice for pair in own) for own in by_scan], list(map(len, by_scan)))
    errors = [100 * abs(pair.difference_mm3) / pair.reference_mm3 for pair in pairs]
    return {
        "compared": len(pairs),
        **left_out,
        **mean.fields("dice"),
        "median_dice": _median([pair.dice for pair in pairs]),
        "median_volume_error_percent": _median(errors),
        "volume_difference_mm3": _bland_altman([pair.difference_mm3 for pair in pairs]),
        "volume_difference_percent": _bland_altman([pair.difference_percent for pair in pairs]),
    }, pairs


def _median(values: Sequence[float]) -> float | None:
    return float(np.median(values)) if values else None


def _bland_altman(differences: Sequence[float]) -> dict[str, Any]:
    bias = float(np.mean(differences)) if differences else None
    if bias is None or len(differences) < 2:
        return {"bias": bias, "limits_of_agreement": None}
    spread = _LIMIT * float(np.std(differences, ddof=1))
    return {"bias": bias, "limits_of_agreement": [bias - spread, bias + spread]}
