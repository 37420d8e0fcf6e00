"""Choosing one series of each study: of the whole chest, in thin slices, and like the patient's other visits."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from lungdet.anatomy.sampling import axial_axis
from lungdet.records import Scan, Source
from lungdet.scans.grid import THICK_SLICE_MM, Grid

_SAME_PLACE_MM = 15.0
_WHOLE_SHARE = 0.9  # of the most lung that any series of the study shows
_COST_OF_OTHER_KERNEL, _COST_OF_THICKNESS = 0.5, 0.3  # a doubled slice thickness between two visits costs 0.7


class Survey(NamedTuple):
    """What a series' voxels show. Descriptions and slice counts are weak guides."""

    error: str = ""  # why it is unusable
    lung_ml: float = 0.0
    is_cut: bool = False
    is_axial: bool = True
    corners: np.ndarray | None = None  # (2, 3): of the box around its lungs

    @classmethod
    def of(cls, scan: Scan) -> Self:
        """Of a scan that was read and checked."""
        grid = Grid(scan.hu.shape, scan.affine)
        points = scan.lungs.points() if scan.lungs else np.zeros((0, 3))
        return cls(
            error=next((event.kind.replace("_", " ") for event in scan.events if event.is_error), ""),
            lung_ml=scan.lungs.volume_ml if scan.lungs else 0.0,
            is_cut=any(event.kind in ("partial_lungs", "crop") for event in scan.events),
            is_axial=bool(grid.spacing[axial_axis(grid)] > 0.8 * grid.spacing.max()),
            corners=np.array([points.min(0), points.max(0)]) if len(points) else None,
        )


class PassedOver(NamedTuple):
    """A series that was not chosen."""

    source: Source
    chosen: Source
    reason: str


class Choice(NamedTuple):
    """The series of one study that may still be chosen, and why each of the others may not."""

    left: list[Source]
    reasons: dict[str, str]  # by scan id

    def keeping(self, is_good: Callable[[Source], bool], reason: Callable[[Source], str]) -> "Choice":
        """Without those that fail a test, unless all do."""
        good = [source for source in self.left if is_good(source)] or self.left
        return Choice(good, self.reasons | {one.scan_id: reason(one) for one in self.left if one not in good})


def lie_together(surveys: Sequence[Survey]) -> bool:
    """Whether each series' lungs lie within the largest ones, as those of one acquisition do."""
    boxes = [one.corners for one in sorted(surveys, key=lambda one: -one.lung_ml) if one.corners is not None]
    return all(
        (box[0] > boxes[0][0] - _SAME_PLACE_MM).all() and (box[1] < boxes[0][1] + _SAME_PLACE_MM).all() for box in boxes
    )


def shortlist(
    study: Sequence[Source], survey: Callable[[Source], Survey], has_labels: Callable[[Source], bool]
) -> Choice:
    """The series that are good in themselves. A lone one is not read."""
    choice = Choice(list(study), {})
    if len(study) == 1:
        return choice
    seen = {source: survey(source) for source in study}
    choice = choice.keeping(lambda one: not seen[one].error, lambda one: f"It is unusable ({seen[one].error}).")
    choice = choice.keeping(has_labels, lambda _: "The labels are on another series.")
    most_ml = max(seen[source].lung_ml for source in choice.left)
    choice = choice.keeping(
        lambda one: seen[one].lung_ml >= _WHOLE_SHARE * most_ml,
        lambda one: f"It shows less lung: {seen[one].lung_ml:,.0f} against {most_ml:,.0f} ml.",
    )
    choice = choice.keeping(lambda one: not seen[one].is_cut, lambda _: "It cuts the lungs off.")
    choice = choice.keeping(lambda one: seen[one].is_axial, lambda _: "It is a coronal or sagittal reformat.")
    return choice.keeping(lambda one: _slice_mm(one) <= THICK_SLICE_MM, _thicker)


def most_alike(choices: Sequence[Choice]) -> list[Choice]:
    """With one series left in each of a patient's studies. Each series is tried as the model for all others."""

    def cost(source: Source, model: Source) -> float:
        kernels = {source.info.kernel, model.info.kernel} - {None}
        unlike = abs(math.log(_slice_mm(source) / _slice_mm(model))) + _COST_OF_OTHER_KERNEL * (len(kernels) > 1)
        return round(unlike + _COST_OF_THICKNESS * math.log(_slice_mm(source)), 6)

    def total(model: Source) -> float:
        return sum(min(cost(source, model) for source in choice.left) for choice in choices)

    models = sorted((one for choice in choices for one in choice.left), key=lambda one: one.info.series_number or 0)
    model = min(models, key=total)
    final = []
    for choice in choices:
        best = min(choice.left, key=lambda one: (cost(one, model), one.info.series_number or 0))
        reasons = {}
        for source in choice.left:
            if _slice_mm(source) > _slice_mm(best):
                reasons[source.scan_id] = _thicker(source)
            elif len(choices) > 1 and cost(source, model) > cost(best, model):
                reasons[source.scan_id] = "Its slices or its kernel are less like those of the other visits."
            elif source is not best:
                reasons[source.scan_id] = "It is no better than another series of the same study or day."
        final.append(Choice([best], choice.reasons | reasons))
    return final


def _slice_mm(source: Source) -> float:
    return source.info.slice_mm or THICK_SLICE_MM


def _thicker(source: Source) -> str:
    return f"Its slices are thicker ({_slice_mm(source):g} mm)."
