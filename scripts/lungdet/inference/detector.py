"""From a prepared volume to boxes: windows, selection and NMS around the network."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from lungdet.inference.windows import Span, windows
from lungdet.inference.winograd import use_winograd
from lungdet.model.network import RetinaNet, folded, nonfinite_entries
from lungdet.model.vitals import MIN_SIDE, Vitals, blindness, box_faults, score_faults
from lungdet.ops import AnchorGrid, nms, select_boxes
from lungdet.records import Event

SCORE_THRESHOLD, CANDIDATES_PER_LEVEL, MAX_DETECTIONS = 0.02, 1000, 300  # the model zoo's
_QUIET_LOGIT = math.log(SCORE_THRESHOLD / (1 - SCORE_THRESHOLD)) - 0.1  # safely under it in any precision

# For `compact` the context covers the receptive field, so windows cannot change the result. No context can do that
# for `resnet50`, whose GroupNorm sees the whole window.
_HALO = {"compact": (56, 56, 56), "resnet50": (16, 16, 8)}
_WINDOW = {"compact": (384, 384, 384), "resnet50": (448, 384, 128)}
_ZOO_WINDOW, _ZOO_OVERLAP = (512, 512, 192), 0.25


@dataclass(frozen=True)
class Detections:
    """Corner boxes in voxels, best first, and what was wrong with the output that they came from."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    faults: tuple[Event, ...]


@dataclass(frozen=True)
class _Part:
    """One level's head outputs over one part of the volume."""

    level: int
    grid: AnchorGrid
    logits: Tensor
    deltas: Tensor


class Detector:
    """Runs a frozen copy of `network` over volumes of any size.

    `exact` runs `resnet50` as the model zoo does, in fixed windows whose overlaps are averaged. Otherwise windows
    are fitted to the volume, up to `window`.
    """

    def __init__(self, network: RetinaNet, *, window: Sequence[int] | None = None, exact: bool = False) -> None:
        self.recipe = network.recipe
        self.blend = exact and self.recipe.architecture == "resnet50"
        self.window = self.recipe.padded(window or (_ZOO_WINDOW if self.blend else _WINDOW[self.recipe.architecture]))
        # Folding and bounded activations can both turn an infinite weight into a finite, meaningless output.
        self.broken = nonfinite_entries(network.state_dict())
        self.network = folded(network)
        self.device = next(network.parameters()).device
        if self.device.type == "cpu" and not exact:
            use_winograd(self.network)

    @torch.inference_mode()
    def __call__(self, image: Tensor, dtype: torch.dtype = torch.float32, *, shrink: int = 1) -> Detections:
        """`image` is (X, Y, Z), scaled to 0..1. `shrink` divides the window's sides, to save memory."""
        window = self.recipe.padded([max(side // shrink, 1) for side in self.window])
        parts = self._blended if self.blend else self._tiled
        chosen: list[list] = [[] for _ in self.recipe.strides]
        vitals = []
        for part in parts(image, window, dtype):
            vitals.append(Vitals.of(part.logits))
            chosen[part.level].append(
                select_boxes(
                    part.logits,
                    part.deltas,
                    part.grid,
                    threshold=SCORE_THRESHOLD,
                    max_boxes=CANDIDATES_PER_LEVEL,
                    image_size=tuple(image.shape),
                )
            )
        nonfinite = torch.stack([torch.stack([s.nonfinite for s in level]).sum() for level in chosen]).tolist()
        boxes, scores, labels = (torch.cat(column).cpu() for column in zip(*map(_best, chosen), strict=True))

        sides = boxes[:, 3:] - boxes[:, :3]
        faults = self._nonfinite_faults(nonfinite) or score_faults(vitals) or list(self._blindness)
        faults += box_faults(sides, scores, image.shape, self.recipe.spacing_mm)
        whole = (sides >= MIN_SIDE).all(1)
        boxes, scores, labels = (column[whole].to(self.device) for column in (boxes, scores, labels))
        kept = nms(boxes, scores, self.recipe.nms_iou, labels=labels, max_boxes=MAX_DETECTIONS)
        return Detections(boxes[kept].cpu(), scores[kept].cpu(), labels[kept].cpu(), tuple(faults))

    def windows(self, shape: Sequence[int], limit: Sequence[int] | None = None) -> list[tuple[Span, ...]]:
        return windows(shape, limit or self.window, self.recipe.multiple, _HALO[self.recipe.architecture])

    @cached_property
    def _blindness(self) -> list[Event]:
        return blindness(self.network)

    def _tiled(self, image: Tensor, window: Sequence[int], dtype: torch.dtype) -> Iterator[_Part]:
        for spans in self.windows(image.shape, window):
            patch = image[tuple(slice(span.start, span.stop) for span in spans)]
            maps = self._heads(self._padded(patch), dtype, lazy=True)
            for level, (logits, deltas) in enumerate(maps):
                grid = self.recipe.grid(level, [s.own_stop for s in spans], [s.own_start for s in spans])
                first = [(s.own_start - s.start) // step for s, step in zip(spans, grid.stride, strict=True)]
                x, y, z = (slice(low, low + n) for low, n in zip(first, grid.shape, strict=True))
                yield _Part(level, grid, logits[0, :, x, y, z], deltas[0, :, x, y, z])

    def _blended(self, image: Tensor, window: Sequence[int], dtype: torch.dtype) -> Iterator[_Part]:
        from monai.inferers import sliding_window_inference

        def predict(batch: Tensor) -> tuple[Tensor, ...]:
            return tuple(head.float() for level in self._heads(batch, dtype, lazy=False) for head in level)

        batch = self._padded(image)
        if image.numel() < math.prod(window):
            maps = predict(batch)
        else:
            maps = tuple(sliding_window_inference(batch, window, 1, predict, overlap=_ZOO_OVERLAP))
        for level, grid in enumerate(self.recipe.grids(batch.shape[2:])):
            yield _Part(level, grid, maps[2 * level][0], maps[2 * level + 1][0])

    def _padded(self, image: Tensor) -> Tensor:
        x, y, z = (full - side for full, side in zip(self.recipe.padded(image.shape), image.shape, strict=True))
        return pad(image.to(self.device), (0, z, 0, y, 0, x))[None, None]

    def _heads(self, batch: Tensor, dtype: torch.dtype, *, lazy: bool) -> list[tuple[Tensor, Tensor]]:
        """Each level's logits and deltas. `lazy` skips the box head on a level where no anchor can be selected."""
        maps = []
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            for features in self.network.feature_extractor(batch):
                logits = self.network.classification_head(features)
                if lazy and (logits < _QUIET_LOGIT).all():
                    channels = self.network.regression_head.bbox_reg.out_channels
                    maps.append((logits, logits.new_zeros(1, channels, *logits.shape[2:])))
                else:
                    maps.append((logits, self.network.regression_head(features)))
        return maps

    def _nonfinite_faults(self, per_level: list[int]) -> list[Event]:
        if self.broken:
            message = f"The weights hold NaN or infinity, first in {self.broken[0]}. Use an earlier checkpoint."
            return [
                Event("nonfinite_weights", message, "degenerate", {"entries": len(self.broken), "levels": per_level})
            ]
        if any(per_level):
            message = f"{sum(per_level)} anchors gave NaN or infinity. The weights have diverged: use earlier ones."
            return [Event("nonfinite_output", message, "degenerate", {"levels": per_level})]
        return []


def _best(selections: Sequence) -> tuple[Tensor, Tensor, Tensor]:
    """One level's best candidates over all windows."""
    boxes, scores, labels = (
        torch.cat([getattr(s, name) for s in selections]) for name in ("boxes", "scores", "labels")
    )
    order = scores.argsort(descending=True, stable=True)[:CANDIDATES_PER_LEVEL]
    return boxes[order], scores[order], labels[order]
