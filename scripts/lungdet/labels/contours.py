"""From outlines on single slices to boxes: those that overlap from slice to slice are one nodule."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungdet.labels.common import Annotation, box_around

FLAT = 0.25  # an outline that is thinner than this share of its width was drawn on one slice
THICKEST_SLICE_MM = 10.0  # outlines further apart than this are not on neighbouring slices
LONE_SLICE_MM = 3.0  # the depth of an outline where no two show the slice spacing
FEWEST_SLICES = 3  # outlines on fewer slices show a nodule's width, but not its depth


def outlined(points: np.ndarray, names: tuple[str, ...] = ()) -> Annotation:
    """A nodule drawn on one slice is taken to be as deep as it is wide, unless `join_slices` finds more slices."""
    box = box_around(points)
    thinnest, width = 3 + box[3:].argmin(), np.sort(box[3:])[1:].mean()
    if box[thinnest] >= FLAT * width:
        return Annotation(box, names=names)
    box[thinnest] = width
    return Annotation(box, names=names, outline=points)


def slicing(outlines: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """The direction across the slices on which the outlines were drawn, and their usual distance."""
    if not outlines:
        return np.array([0.0, 0.0, 1.0]), LONE_SLICE_MM
    longest = max(outlines, key=len)
    normal = np.linalg.svd(longest - longest.mean(axis=0), full_matrices=False)[2][-1]
    steps = _steps(outlines, normal)
    steps = steps[steps <= THICKEST_SLICE_MM + 0.1]
    return normal, float(np.quantile(steps, 0.5, method="lower")) if len(steps) else LONE_SLICE_MM


def _steps(outlines: Sequence[np.ndarray], normal: np.ndarray) -> np.ndarray:
    steps = np.diff(np.sort([points.mean(axis=0) @ normal for points in outlines]))
    return steps[steps > 0.1]


def stacks(outlines: Sequence[np.ndarray], normal: np.ndarray, step: float) -> list[tuple[list[int], np.ndarray]]:
    """The indices and the box of each group of outlines that overlap from slice to slice."""
    from scipy.sparse.csgraph import connected_components

    if not outlines:
        return []
    own_step = max(step, slicing(outlines)[1]) if len(outlines) > 2 else step  # they may be on every second slice
    reach = np.array([box_around(points, 1.5 * own_step * np.abs(normal)) for points in outlines])
    touching = [(np.abs(reach[:, :3] - box[:3]) <= (reach[:, 3:] + box[3:]) / 2).all(axis=1) for box in reach]
    count, stack_of = connected_components(np.array(touching), directed=False)
    groups = (np.flatnonzero(stack_of == stack).tolist() for stack in range(count))
    return [(group, box_around(np.vstack([outlines[i] for i in group]), step * np.abs(normal))) for group in groups]


def join_slices(files: Sequence[Sequence[Annotation]]) -> list[list[Annotation]]:
    """The annotations of a scan's files, with one in place of each stack of outlines. A file may hold one slice."""
    alike = defaultdict(list)
    for one in (annotation for own in files for annotation in own):
        if one.outline is not None:
            alike[one.role, one.reader, one.label, np.ptp(one.outline, axis=0).argmin()].append((one, one.outline))
    joined: dict[Annotation, list[Annotation]] = {}
    for pairs in alike.values():
        annotations, outlines = zip(*pairs, strict=True)
        normal, step = slicing(outlines)
        for group, box in stacks(outlines, normal, step):
            if len(_steps([outlines[index] for index in group], normal)) + 1 >= FEWEST_SLICES:
                joined |= {annotations[index]: [] for index in group}
                joined[annotations[group[0]]] = [replace(annotations[group[0]], box=box, outline=None)]
    return [[new for annotation in own for new in joined.get(annotation, [annotation])] for own in files]
