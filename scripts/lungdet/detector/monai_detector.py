"""Our NaN-tolerant heads and float32 matchers, in the form that MONAI's RetinaNetDetector takes."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from monai.apps.detection.networks import retinanet_network
from monai.apps.detection.utils import ATSS_matcher
from torch import Tensor, nn

from lungdet.detector.matchers import MatchInputs, hungarian
from lungdet.errors import LungdetError
from lungdet.ops import AnchorGrid, atss_assign, box_iou

log = logging.getLogger(__name__)

# The last layer of each head, and the value that replaces a non-finite output.
_STOCK_HEADS: dict[type, tuple[str, float]] = {
    retinanet_network.RetinaNetClassificationHead: ("cls_logits", -100.0),
    retinanet_network.RetinaNetRegressionHead: ("bbox_reg", 0.0),
}


class _MoveToGradient(torch.autograd.Function):
    """Makes the values finite and their gradient NaN: MONAI's checks pass, and the step is skipped."""

    @staticmethod
    def forward(context: Any, values: Tensor, fill: float) -> Tensor:
        context.poison = (values * 0).sum()  # 0, or NaN if any value is not finite
        return values.nan_to_num(fill, fill, fill)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient + context.poison, None


class NanTolerantHead(nn.Module):
    """Has the layers of one of MONAI's heads, under the same names, and never raises."""

    def __init__(self, head: nn.Module, *, guard: bool) -> None:
        super().__init__()
        self.output_name, self.fill = _STOCK_HEADS[type(head)]
        self.conv: Any = head.conv
        self.add_module(self.output_name, getattr(head, self.output_name))
        self.guard = guard
        self.train(head.training)

    def forward(self, features: Tensor | Sequence[Tensor]) -> list[Tensor]:
        """One map for each level. With `guard`, all values are finite."""
        levels = [features] if isinstance(features, Tensor) else features
        outputs = [getattr(self, self.output_name)(self.conv(level)) for level in levels]
        if not self.guard:
            return outputs
        if not self.training and not all(output.isfinite().all() for output in outputs):
            log.warning("%s is not finite. This result is degenerate: it does not mean no nodules.", self.output_name)
        return [_MoveToGradient.apply(output, self.fill) for output in outputs]


def replace_heads(network: nn.Module, *, guard: bool) -> int:
    """Replace MONAI's heads wherever they are in `network`, and return their number."""
    places = [
        (parent, name, head)
        for parent in network.modules()
        for name, head in parent.named_children()
        if type(head) in _STOCK_HEADS
    ]
    for parent, name, head in places:
        setattr(parent, name, NanTolerantHead(head, guard=guard))
    return len(places)


def use_nan_tolerant_heads(network: nn.Module) -> nn.Module:
    """Give MONAI's RetinaNet heads that never raise. Its parameters and its state dict stay the same.

    In training, a non-finite output becomes a NaN gradient, so a GradScaler or `SkipStepHandler` skips the step.
    In evaluation it is logged, and its anchors are never selected.

    Args:
        network: MONAI's RetinaNet, or a module that holds one, such as its RetinaNetDetector. It is changed in
            place and returned.
    """
    if not replace_heads(network, guard=True) and not any(isinstance(m, NanTolerantHead) for m in network.modules()):
        raise LungdetError(f"A {type(network).__name__} has none of MONAI's RetinaNet heads. Give MONAI's RetinaNet.")
    return network


class ATSSMatcher(ATSS_matcher.ATSSMatcher):
    """ATSS in float32, for `RetinaNetDetector.proposal_matcher`. A box that overlaps no anchor gets no positives.

    Args:
        num_candidates: How many of the nearest cells on each level are candidates for a box.
    """

    def __init__(self, num_candidates: int = 4) -> None:
        super().__init__(num_candidates, center_in_gt=False)

    def compute_matches(
        self, boxes: Tensor, anchors: Tensor, num_anchors_per_level: Sequence[int], num_anchors_per_loc: int
    ) -> tuple[Tensor, Tensor]:
        """The overlaps, and each anchor's box. Despite its name, MONAI's `num_anchors_per_level` counts cells."""
        levels = anchors.float().split([cells * num_anchors_per_loc for cells in num_anchors_per_level])
        grids = [_grid_of(level, num_anchors_per_loc) for level in levels]
        boxes = boxes.float()
        exact_anchors = torch.cat([grid.boxes(boxes.device) for grid in grids])
        positives, positive_boxes = self._assign(boxes, grids, exact_anchors)
        matches = torch.full((len(anchors),), self.BELOW_LOW_THRESHOLD, device=boxes.device)
        matches[positives] = positive_boxes
        return box_iou(boxes, exact_anchors), matches

    def _assign(self, boxes: Tensor, grids: Sequence[AnchorGrid], anchors: Tensor) -> tuple[Tensor, Tensor]:
        return atss_assign(boxes, grids, candidates=self.num_candidates)


class HungarianMatcher(ATSSMatcher):
    """One anchor for each box, for `RetinaNetDetector.proposal_matcher`.

    MONAI gives a matcher no predictions, so the cost is the overlap alone.
    """

    def __init__(self) -> None:
        super().__init__()

    def _assign(self, boxes: Tensor, grids: Sequence[AnchorGrid], anchors: Tensor) -> tuple[Tensor, Tensor]:
        labels = torch.zeros(len(boxes), dtype=torch.long, device=boxes.device)
        zeros = torch.zeros_like(anchors)
        return hungarian(MatchInputs(boxes, labels, grids, anchors, zeros[:, :1], zeros))


def _grid_of(anchors: Tensor, per_cell: int) -> AnchorGrid:
    """The grid behind one level's anchors. MONAI may have rounded them to half precision, but not near the origin."""
    cells = anchors.view(-1, per_cell, 6).cpu()
    centres = (cells[:, 0, :3] + cells[:, 0, 3:]) / 2
    moved = centres != centres[0]
    # z runs fastest, so the first cell that differs along an axis shows how many cells the faster axes have.
    first_x = int(moved[:, 0].byte().argmax()) or len(centres)
    first_y = int(moved[:, 1].byte().argmax()) or first_x
    shape = (len(centres) // first_x, first_x // first_y, first_y)
    x, y, z = (
        round(float(centres[first, axis] - centres[0, axis])) if shape[axis] > 1 else 1
        for axis, first in enumerate((first_x, first_y, 1))
    )
    sizes = tuple(map(tuple, (cells[0, :, 3:] - cells[0, :, :3]).tolist()))
    return AnchorGrid(shape, (x, y, z), sizes, tuple(centres[0].tolist()))
