"""Which anchors answer for which labelled box. Each matcher returns (anchor indices, box indices), by anchor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import logsigmoid

from lungdet.ops import AnchorGrid, atss_assign, box_iou, decode_boxes

_SHORTLIST = 32  # anchors considered for each box
_LOGIT_LIMIT = 20.0
_FORBIDDEN = 1e6


@dataclass(frozen=True)
class Problem:
    """One image's labels and predictions."""

    boxes: Tensor  # (G, 6)
    labels: Tensor  # (G,)
    grids: Sequence[AnchorGrid]
    anchors: Tensor  # (N, 6)
    logits: Tensor  # (N, classes)
    deltas: Tensor  # (N, 6)


def atss(problem: Problem) -> tuple[Tensor, Tensor]:
    """Several anchors a box, by geometry alone."""
    return atss_assign(problem.boxes, problem.grids, candidates=4)


@torch.no_grad()
def hungarian(problem: Problem) -> tuple[Tensor, Tensor]:
    """One anchor a box, at the least total cost. A box that overlaps no anchor gets none."""
    overlap = box_iou(problem.boxes, problem.anchors).float()
    wanted = max(_SHORTLIST, len(problem.boxes))
    shortlist = overlap.argsort(dim=1, descending=True, stable=True)[:, :wanted].unique()
    overlap = overlap[:, shortlist]

    # From logits, as log(1 - p + eps) is infinite in half precision. NaN counts as the worst possible score.
    logits = problem.logits[shortlist].float().nan_to_num(-_LOGIT_LIMIT).clamp(-_LOGIT_LIMIT, _LOGIT_LIMIT)
    predicted = decode_boxes(problem.deltas[shortlist].float(), problem.anchors[shortlist])
    fit = box_iou(problem.boxes, predicted).float()
    cost = -0.25 * logsigmoid(logits.T[problem.labels]) - fit - 2 * overlap
    cost = cost.masked_fill(overlap <= 0, _FORBIDDEN)

    pairs = linear_sum_assignment(cost.T.double().cpu().numpy())
    columns, boxes = (torch.as_tensor(indices, device=cost.device) for indices in pairs)
    allowed = overlap[boxes, columns] > 0
    return shortlist[columns[allowed]], boxes[allowed]


MATCHERS: dict[str, Callable[[Problem], tuple[Tensor, Tensor]]] = {"atss": atss, "hungarian": hungarian}
