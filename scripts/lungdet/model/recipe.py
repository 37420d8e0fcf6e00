"""What a network needs around it to give the answers that it was trained to give."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lungdet.ops import AnchorGrid

Triple = tuple[int, int, int]
Sizes = tuple[tuple[float, float, float], ...]


@dataclass(frozen=True)
class Recipe:
    """Stored in every weights file, so that inference never needs a matching config."""

    architecture: str
    spacing_mm: tuple[float, float, float]  # along R, A and S
    window_hu: tuple[float, float]  # scaled to 0..1, and clipped
    strides: tuple[Triple, ...]  # of each pyramid level, in voxels
    anchors: tuple[Sizes, ...]  # of each pyramid level, in voxels
    nms_iou: float
    anchor_offset: bool = False  # anchors lie half a stride further on, as in MONAI 1.6
    classes: tuple[str, ...] = ("nodule",)
    threshold: float | None = None  # the operating threshold, chosen on validation
    patients: tuple[str, ...] = ()  # hashes of those whose scans shaped the weights

    @property
    def multiple(self) -> Triple:
        """What the sides of the network's input must be multiples of."""
        return self.strides[-1]

    def padded(self, shape: Sequence[int]) -> list[int]:
        """The smallest input of the network that holds `shape`."""
        return [math.ceil(side / step) * step for side, step in zip(shape, self.multiple, strict=True)]

    def grid(self, level: int, stop: Sequence[int], start: Sequence[int] = (0, 0, 0)) -> AnchorGrid:
        """One level's anchors for the voxels from `start`, a multiple of the stride, up to `stop`."""
        stride = self.strides[level]
        x, y, z = (math.ceil((high - low) / step) for low, high, step in zip(start, stop, stride, strict=True))
        i, j, k = (low + (step // 2 if self.anchor_offset else 0) for low, step in zip(start, stride, strict=True))
        return AnchorGrid((x, y, z), stride, self.anchors[level], (i, j, k))

    def grids(self, shape: Sequence[int]) -> list[AnchorGrid]:
        return [self.grid(level, shape) for level in range(len(self.strides))]


RECIPES = {
    "compact": Recipe(
        architecture="compact",
        spacing_mm=(1.0, 1.0, 1.0),
        window_hu=(-1024.0, 400.0),
        strides=((4, 4, 4), (8, 8, 8)),
        anchors=(((4, 4, 4), (6, 6, 6), (9, 9, 9)), ((13, 13, 13), (19, 19, 19), (28, 28, 28))),
        nms_iou=0.05,  # two nodules hardly ever overlap
    ),
    "resnet50": Recipe(
        architecture="resnet50",
        spacing_mm=(0.703125, 0.703125, 1.25),
        window_hu=(-1024.0, 300.0),
        strides=((4, 4, 2), (8, 8, 4), (16, 16, 8)),
        # The zoo asks for (8, 6, 5) on the first level, but MONAI rounds half sizes.
        anchors=(
            ((6, 8, 4), (8, 6, 4), (10, 10, 6)),
            ((12, 16, 8), (16, 12, 10), (20, 20, 12)),
            ((24, 32, 16), (32, 24, 20), (40, 40, 24)),
        ),
        nms_iou=0.22,
    ),
}
