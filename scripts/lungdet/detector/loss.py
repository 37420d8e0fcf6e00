"""The training loss, with hard-negative mining. It is float32 whatever the network's precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss, softplus

from lungdet.detector.heads import Predictions
from lungdet.detector.matchers import MATCHERS, Matcher, MatchInputs, padded_matches
from lungdet.errors import require_choice
from lungdet.ops import box_iou, decode_boxes, encode_boxes, giou_loss

# The model zoo's sampler: 64 anchors a patch, 0.3 of them positive, the negatives from the hardest 20 times as many.
_ZOO_POSITIVES, _ZOO_NEGATIVES_EACH, _ZOO_MIN_NEGATIVES, _ZOO_POOL = 19, 7 / 3, 16, 20
_NEAR_MISS = 0.3  # of the best overlap that any anchor has with the box
_SMOOTH_L1_BETA = 1 / 9


@dataclass(frozen=True)
class Targets:
    """One patch's labels, in its voxels."""

    boxes: Tensor  # (G, 6) corners
    labels: Tensor  # (G,)
    ignored: Tensor  # (I, 6) corners: neither nodule nor background
    valid: Tensor  # (X, Y, Z) bool: false in padding

    def to(self, device: torch.device) -> "Targets":
        """A copy on `device`. Copying from the CPU does not wait for the device."""
        return self.map(lambda value: value.to(device, non_blocking=value.is_cpu))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Targets":
        """A copy with `function` applied to each tensor."""
        return Targets(*map(function, vars(self).values()))


@dataclass(frozen=True)
class _Assignment:
    """What each anchor of a patch is trained to do."""

    positives: Tensor  # indices of anchors
    positive_boxes: Tensor  # the index of each one's box
    negatives: Tensor  # indices of anchors
    regressed: Tensor  # indices of the anchors that learn a box
    regressed_boxes: Tensor
    anchors_per_box: Tensor  # (G,) positives
    matched_boxes: int  # how many have one


@dataclass(frozen=True)
class _Masks:
    """An assignment in tensors whose shapes do not depend on their values, so that making it waits for nothing."""

    matches: Tensor  # indices of anchors; -1 for none
    match_boxes: Tensor
    box_of_anchor: Tensor  # (N,) -1 for none
    negative: Tensor  # (N,) bool
    anchors_per_box: Tensor  # (G,)

    @property
    def counts(self) -> Tensor:
        masks = (self.matches >= 0, self.box_of_anchor >= 0, self.negative, self.anchors_per_box > 0)
        return torch.stack([mask.sum() for mask in masks])

    def indices(self, positives: int, regressed: int, negatives: int, boxes: int) -> _Assignment:
        """The arguments are `counts`, as numbers."""
        kept = _where(self.matches >= 0, positives)
        learn_box = _where(self.box_of_anchor >= 0, regressed)
        return _Assignment(
            positives=self.matches[kept],
            positive_boxes=self.match_boxes[kept],
            negatives=_where(self.negative, negatives),
            regressed=learn_box,
            regressed_boxes=self.box_of_anchor[learn_box],
            anchors_per_box=self.anchors_per_box,
            matched_boxes=boxes,
        )


class DetectionLoss:
    """The classification and box loss of a batch.

    Args:
        matcher: "atss", "hungarian", or a function from `MatchInputs` to (anchor indices, box indices).
        box_loss: "l1" for smooth L1 on the offsets, or "giou".
        sampling: With "focal", every nodule has the same weight, and the hardest negatives are weighted as in the
            focal loss. Anchors that narrowly miss being positive learn the box but no score, because mining would
            pick them first and teach that nodules are background. "zoo" is the model zoo's loss: cross-entropy on
            a random sample of anchors.
        hard_negatives: How many negatives of each patch "focal" uses.
        classification_loss: A loss from (logits, targets) to one number, such as MONAI's FocalLoss. It replaces
            the built-in one, on the anchors that `sampling` selects.
    """

    def __init__(
        self,
        *,
        matcher: str | Matcher = "atss",
        box_loss: str = "l1",
        sampling: str = "focal",
        hard_negatives: int = 256,
        classification_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.matcher = matcher if callable(matcher) else MATCHERS[require_choice("matcher", matcher, MATCHERS)]
        self.box_loss = require_choice("box_loss", box_loss, ("l1", "giou"))
        self.focal = require_choice("sampling", sampling, ("focal", "zoo")) == "focal"
        self.hard_negatives, self.classification_loss = hard_negatives, classification_loss

    def __call__(self, predictions: Predictions, targets: Sequence[Targets]) -> dict[str, Tensor]:
        anchors = predictions.anchors
        patches = list(zip(predictions.logits, predictions.deltas, targets, strict=True))
        masks = [
            self._assign(MatchInputs(target.boxes, target.labels, predictions.grids, anchors, logits, offsets), target)
            for logits, offsets, target in patches
        ]
        counts = torch.stack([one.counts for one in masks]).tolist()  # the only time that it waits for the device
        sums, deltas, references, boxes = [], [], [], []
        count = 0
        for (logits, offsets, target), patch_masks, patch_counts in zip(patches, masks, counts, strict=True):
            assignment = patch_masks.indices(*patch_counts)
            patch_sum, patch_count = self._classification_loss(logits, target.labels, assignment)
            sums.append(patch_sum)
            count += patch_count
            deltas.append(offsets[assignment.regressed])
            references.append(anchors[assignment.regressed])
            boxes.append(target.boxes[assignment.regressed_boxes])
        return {
            "classification": torch.stack(sums).sum() / max(count, len(targets)),
            "box": self._box_loss(torch.cat(deltas), torch.cat(references), torch.cat(boxes)),
        }

    @torch.no_grad()
    def _assign(self, inputs: MatchInputs, target: Targets) -> _Masks:
        centres = (inputs.anchors[:, :3] + inputs.anchors[:, 3:]) / 2
        valid = target.valid[tuple(centres.long().T)]
        matches, match_boxes = padded_matches(self.matcher, inputs)
        matches = matches.where(valid[matches], -1)

        box_of_anchor = torch.full_like(valid, -1, dtype=torch.long)
        if len(target.boxes) and self.focal:
            overlap = box_iou(target.boxes, inputs.anchors)
            share, nearest = (overlap / overlap.amax(1, keepdim=True).clamp_min(1e-6)).max(0)
            box_of_anchor = torch.where(valid & (share > _NEAR_MISS), nearest, box_of_anchor)
        box_of_anchor = torch.cat([box_of_anchor, box_of_anchor[:1]])  # a spare entry, for the matches at -1
        box_of_anchor = box_of_anchor.index_put((matches,), match_boxes)[:-1]
        boxes = torch.arange(len(target.boxes), device=valid.device)
        anchors_per_box = ((match_boxes == boxes[:, None]) & (matches >= 0)).sum(1)

        ignored = ((centres[:, None] >= target.ignored[:, :3]) & (centres[:, None] <= target.ignored[:, 3:])).all(2)
        negative = valid & (box_of_anchor < 0) & ~ignored.any(1)
        return _Masks(matches, match_boxes, box_of_anchor, negative, anchors_per_box)

    def _classification_loss(self, logits: Tensor, labels: Tensor, assignment: _Assignment) -> tuple[Tensor, int]:
        """One patch's summed loss, and what it adds to the batch's divisor."""
        anchors, boxes = assignment.positives, assignment.positive_boxes
        if self.focal:
            negative_anchors = _hardest(logits, assignment.negatives, self.hard_negatives)
        else:
            chosen = torch.randperm(len(anchors), device=logits.device)[:_ZOO_POSITIVES]
            anchors, boxes = anchors[chosen], boxes[chosen]
            count = max(_ZOO_MIN_NEGATIVES, int(len(chosen) * _ZOO_NEGATIVES_EACH))
            pool = _hardest(logits, assignment.negatives, count * _ZOO_POOL)
            negative_anchors = pool[torch.randperm(len(pool), device=logits.device)[:count]]
        positives, negatives = logits[anchors], logits[negative_anchors]
        classes = (labels[boxes, None] == torch.arange(logits.shape[1], device=logits.device)).float()

        if self.classification_loss is not None:
            expected = torch.cat([classes, torch.zeros_like(negatives)])
            return self.classification_loss(torch.cat([positives, negatives]), expected).mean(), 1
        positive_losses = binary_cross_entropy_with_logits(positives, classes, reduction="none")
        if not self.focal:
            return positive_losses.sum() + softplus(negatives).sum(), positives.numel() + negatives.numel()
        positive_loss = (positive_losses.sum(1) / assignment.anchors_per_box[boxes]).sum()
        return positive_loss + (negatives.sigmoid() ** 2 * softplus(negatives)).sum(), assignment.matched_boxes

    def _box_loss(self, deltas: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        if self.box_loss == "giou":
            losses = giou_loss(decode_boxes(deltas, anchors), boxes)
        else:
            errors = smooth_l1_loss(deltas, encode_boxes(boxes, anchors), beta=_SMOOTH_L1_BETA, reduction="none")
            losses = errors.sum(1) / 2 if self.focal else errors.mean(1)
        # A sum over no anchors still has a gradient, of zero, which every rank needs to take part in the step.
        return losses.sum() / max(len(losses), 1)


def _where(mask: Tensor, count: int) -> Tensor:
    return torch.nonzero_static(mask, size=count)[:, 0]


def _hardest(logits: Tensor, candidates: Tensor, count: int) -> Tensor:
    """The indices of the negatives that score highest."""
    return candidates[logits.detach()[candidates].amax(1).topk(min(count, len(candidates))).indices]
