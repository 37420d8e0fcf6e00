"""Assigning anchors to labelled boxes. Each matcher returns (anchor indices, box indices), by anchor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import logsigmoid

from lungdet.ops import AnchorGrid, atss_assign, box_iou, decode_boxes

ATSS_CANDIDATES = 4
_SHORTLIST = 32  # anchors considered for each box
_LOGIT_LIMIT = 20.0
_FORBIDDEN = 1e6


@dataclass(frozen=True)
class MatchInputs:
    """One image's labels and predictions."""

    boxes: Tensor  # (G, 6)
    labels: Tensor  # (G,)
    grids: Sequence[AnchorGrid]
    anchors: Tensor  # (N, 6)
    logits: Tensor  # (N, classes)
    deltas: Tensor  # (N, 6)


def atss(inputs: MatchInputs) -> tuple[Tensor, Tensor]:
    """Several anchors for each box, by geometry alone."""
    return atss_assign(inputs.boxes, inputs.grids, candidates=ATSS_CANDIDATES)


@torch.no_grad()
def hungarian(inputs: MatchInputs) -> tuple[Tensor, Tensor]:
    """One anchor for each box, at the lowest total cost. A box that overlaps no anchor gets none."""
    overlap = box_iou(inputs.boxes, inputs.anchors).float()
    count = max(_SHORTLIST, len(inputs.boxes))
    shortlist = overlap.argsort(dim=1, descending=True, stable=True)[:, :count].unique()
    overlap = overlap[:, shortlist]

    # From logits, as log(1 - p + eps) is infinite in half precision. NaN counts as the worst possible score.
    logits = inputs.logits[shortlist].float().nan_to_num(-_LOGIT_LIMIT).clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT)
    predicted = decode_boxes(inputs.deltas[shortlist].float(), inputs.anchors[shortlist])
    fit = box_iou(inputs.boxes, predicted).float()
    cost = -0.25 * logsigmoid(logits.T[inputs.labels]) - fit - 2 * overlap
    cost = cost.masked_fill(overlap <= 0, _FORBIDDEN)

    pairs = linear_sum_assignment(cost.T.double().cpu().numpy())
    columns, boxes = (torch.as_tensor(indices, device=cost.device) for indices in pairs)
    allowed = overlap[boxes, columns] > 0
    return shortlist[columns[allowed]], boxes[allowed]


Matcher = Callable[[MatchInputs], tuple[Tensor, Tensor]]
MATCHERS: dict[str, Matcher] = {"atss": atss, "hungarian": hungarian}
