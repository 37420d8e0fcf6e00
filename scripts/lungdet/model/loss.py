"""The training loss, with hard-negative mining. It is float32 whatever the network's precision."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot, smooth_l1_loss, softplus

from lungdet.model.heads import Predictions
from lungdet.model.matchers import MATCHERS, Problem
from lungdet.ops import box_iou, decode_boxes, encode_boxes, giou_loss

# The model zoo's sampler: 64 anchors a patch, 0.3 of them positive, the negatives from the hardest 20 times as many.
_ZOO_POSITIVES, _ZOO_NEGATIVES_EACH, _ZOO_MIN_NEGATIVES, _ZOO_POOL = 19, 7 / 3, 16, 20
_HARD_NEGATIVES = 256
_NEAR = 0.3  # of the best overlap that any anchor has with the box


@dataclass(frozen=True)
class Targets:
    """One patch's labels, in its voxels."""

    boxes: Tensor  # (G, 6)
    labels: Tensor  # (G,)
    ignored: Tensor  # (I, 6): neither nodule nor background
    valid: Tensor  # (X, Y, Z) bool: false in padding

    def to(self, device: torch.device) -> "Targets":
        return Targets(*(value.to(device) for value in vars(self).values()))


@dataclass(frozen=True)
class _Roles:
    """What each anchor of a patch is trained to do."""

    positives: Tensor  # indices of anchors
    owners: Tensor  # the box of each
    negative: Tensor  # (N,) bool
    regressed: Tensor  # indices of the anchors that learn a box
    goals: Tensor  # the box of each


class DetectionLoss:
    """Classification and box loss of a batch.

    With `zoo_sampling` it is the model zoo's: cross-entropy on a sample of anchors. Otherwise every nodule weighs
    the same, the hardest negatives are weighted as in the focal loss, and anchors that narrowly miss being positive
    learn the box but no score: mining would pick them first, and teach that nodules are background.
    """

    def __init__(self, *, matcher: str = "atss", box_loss: str = "l1", zoo_sampling: bool = False) -> None:
        self.matcher = MATCHERS[matcher]
        self.box_loss = box_loss
        self.zoo_sampling = zoo_sampling

    def __call__(self, predictions: Predictions, targets: Sequence[Targets], seed: int = 0) -> dict[str, Tensor]:
        anchors = torch.cat([grid.boxes(predictions.logits.device) for grid in predictions.grids])
        generator = torch.Generator().manual_seed(seed)
        sums, counts, deltas, references, goals = [], 0, [], [], []
        for logits, offsets, target in zip(predictions.logits, predictions.deltas, targets, strict=True):
            problem = Problem(target.boxes, target.labels, predictions.grids, anchors, logits, offsets)
            roles = self._roles(problem, target)
            wanted = one_hot(target.labels[roles.owners], logits.shape[1]).float()
            total, count = (
                _sampled(logits, wanted, roles, generator) if self.zoo_sampling else _focused(logits, wanted, roles)
            )
            sums.append(total)
            counts += count
            deltas.append(offsets[roles.regressed])
            references.append(anchors[roles.regressed])
            goals.append(target.boxes[roles.goals])
        return {
            "classification": torch.stack(sums).sum() / max(counts, len(targets)),
            "box": self._box_loss(torch.cat(deltas), torch.cat(references), torch.cat(goals)),
        }

    @torch.no_grad()
    def _roles(self, problem: Problem, target: Targets) -> _Roles:
        centres = (problem.anchors[:, :3] + problem.anchors[:, 3:]) / 2
        valid = target.valid[tuple(centres.long().T)]
        positives, owners = self.matcher(problem)
        positives, owners = positives[valid[positives]], owners[valid[positives]]

        goal = torch.full_like(valid, -1, dtype=torch.long)
        if len(target.boxes) and not self.zoo_sampling:
            overlap = box_iou(target.boxes, problem.anchors)
            share, nearest = (overlap / overlap.amax(1, keepdim=True).clamp_min(1e-6)).max(0)
            goal = torch.where(valid & (share > _NEAR), nearest, goal)
        goal[positives] = owners
        regressed = (goal >= 0).nonzero()[:, 0]

        ignored = ((centres[:, None] >= target.ignored[:, :3]) & (centres[:, None] <= target.ignored[:, 3:])).all(2)
        return _Roles(positives, owners, valid & (goal < 0) & ~ignored.any(1), regressed, goal[regressed])

    def _box_loss(self, deltas: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        if self.box_loss == "giou":
            losses = giou_loss(decode_boxes(deltas, anchors), boxes)
        else:
            errors = smooth_l1_loss(deltas, encode_boxes(boxes, anchors), beta=1 / 9, reduction="none")
            losses = errors.mean(1) if self.zoo_sampling else errors.sum(1) / 2
        # A sum over no anchors still has a gradient, of zero, which every rank needs to take part in the step.
        return losses.sum() / max(len(losses), 1)


def _hardest(logits: Tensor, negative: Tensor, count: int) -> Tensor:
    """The indices of the negatives that score highest."""
    candidates = negative.nonzero()[:, 0]
    return candidates[logits.detach()[candidates].amax(1).topk(min(count, len(candidates))).indices]


def _sampled(logits: Tensor, wanted: Tensor, roles: _Roles, generator: torch.Generator) -> tuple[Tensor, int]:
    chosen = torch.randperm(len(wanted), generator=generator)[:_ZOO_POSITIVES]
    count = max(_ZOO_MIN_NEGATIVES, int(len(chosen) * _ZOO_NEGATIVES_EACH))
    pool = _hardest(logits, roles.negative, count * _ZOO_POOL)
    negatives = logits[pool[torch.randperm(len(pool), generator=generator)[:count]]]
    positives = binary_cross_entropy_with_logits(logits[roles.positives[chosen]], wanted[chosen], reduction="none")
    return positives.sum() + softplus(negatives).sum(), positives.numel() + negatives.numel()


def _focused(logits: Tensor, wanted: Tensor, roles: _Roles) -> tuple[Tensor, int]:
    positives = binary_cross_entropy_with_logits(logits[roles.positives], wanted, reduction="none").sum(1)
    _, owner, anchors_each = roles.owners.unique(return_inverse=True, return_counts=True)
    negatives = logits[_hardest(logits, roles.negative, _HARD_NEGATIVES)]
    total = (positives / anchors_each[owner]).sum() + (negatives.sigmoid() ** 2 * softplus(negatives)).sum()
    return total, len(anchors_each)
