"""The training loss, with hard-negative mining. It is float32 whatever the network's precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss, softplus
from torch.nn.utils.rnn import pad_sequence

from lungdet.detector.heads import Predictions
from lungdet.detector.matchers import ATSS_CANDIDATES, MATCHERS, Matcher, MatchInputs, atss
from lungdet.errors import require_choice
from lungdet.ops import box_iou, decode_boxes, encode_boxes, giou_loss
from lungdet.ops.atss import atss_assign_batch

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
        """All patches are handled at once. Masks are (B, N); indices count through the whole batch."""
        anchors = predictions.anchors
        boxes = _padded([target.boxes for target in targets], 0)  # a flat box overlaps nothing
        labels = _padded([target.labels for target in targets], 0)
        with torch.no_grad():
            valid, ignored = _regions(anchors, targets)
            matched = self._match(predictions, anchors, boxes, targets).where(valid, -1)
            box_of_anchor = matched
            if self.focal:
                box_of_anchor = matched.where(matched >= 0, _near_misses(anchors, boxes).where(valid, -1))
            background = valid & ~ignored & (box_of_anchor < 0)
            masks = torch.stack([*self._sample(predictions.logits, matched >= 0, background), box_of_anchor >= 0])
        counts = masks.sum(2).tolist()  # the only time that it waits for the device
        positives, negatives, regressed = (_where(mask, sum(count)) for mask, count in zip(masks, counts, strict=True))

        logits, deltas = predictions.logits.flatten(0, 1), predictions.deltas.flatten(0, 1)
        owners = matched.take(positives)
        classes = (labels.take(owners)[:, None] == torch.arange(logits.shape[1], device=logits.device)).float()
        if self.classification_loss is not None:
            classification = self._custom_loss(logits[positives], classes, logits[negatives], counts)
        elif self.focal:
            classification = _focal_loss(logits[positives], classes, logits[negatives], owners, labels.shape)
        else:
            classification = _zoo_loss(logits[positives], classes, logits[negatives], len(targets))
        wanted = boxes.flatten(0, 1)[box_of_anchor.take(regressed)]
        box = self._box_loss(deltas[regressed], anchors[regressed % len(anchors)], wanted)
        return {"classification": classification, "box": box}

    def _match(self, predictions: Predictions, anchors: Tensor, boxes: Tensor, targets: Sequence[Targets]) -> Tensor:
        """(B, N): the index of each anchor's box, or -1."""
        if self.matcher is atss:
            pairs = [atss_assign_batch(boxes, predictions.grids, candidates=ATSS_CANDIDATES)]
        else:
            pairs = []
            for patch, target in enumerate(targets):
                outputs = predictions.logits[patch], predictions.deltas[patch]
                own, owners = self.matcher(
                    MatchInputs(target.boxes, target.labels, predictions.grids, anchors, *outputs)
                )
                pairs.append((own + patch * len(anchors), owners + patch * boxes.shape[1]))
        matched = torch.full((len(boxes) * len(anchors) + 1,), -1, device=boxes.device)  # the last is for anchor -1
        for own, owners in pairs:
            matched[own] = owners
        return matched[:-1].view(len(boxes), -1)

    def _sample(self, logits: Tensor, positive: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
        """The masks of the positives and the negatives that are trained on."""
        scores = logits.amax(2)
        if self.focal:
            return positive, _highest(scores, background, self.hard_negatives)
        chances = torch.rand_like(scores)
        positive = _highest(chances, positive, _ZOO_POSITIVES)
        wanted = (positive.sum(1, keepdim=True) * _ZOO_NEGATIVES_EACH).long().clamp_min(_ZOO_MIN_NEGATIVES)
        most = int(_ZOO_POSITIVES * _ZOO_NEGATIVES_EACH)
        pool = _highest(scores, background, most * _ZOO_POOL, wanted * _ZOO_POOL)
        return positive, _highest(chances, pool, most, wanted)

    def _custom_loss(self, positives: Tensor, classes: Tensor, negatives: Tensor, counts: list[list[int]]) -> Tensor:
        """Its mean over the patches."""
        assert self.classification_loss is not None
        patches = zip(positives.split(counts[0]), classes.split(counts[0]), negatives.split(counts[1]), strict=True)
        losses = []
        for own_positives, own_classes, own_negatives in patches:
            expected = torch.cat([own_classes, torch.zeros_like(own_negatives)])
            losses.append(self.classification_loss(torch.cat([own_positives, own_negatives]), expected).mean())
        return torch.stack(losses).mean()

    def _box_loss(self, deltas: Tensor, anchors: Tensor, boxes: Tensor) -> Tensor:
        if self.box_loss == "giou":
            losses = giou_loss(decode_boxes(deltas, anchors), boxes)
        else:
            errors = smooth_l1_loss(deltas, encode_boxes(boxes, anchors), beta=_SMOOTH_L1_BETA, reduction="none")
            losses = errors.sum(1) / 2 if self.focal else errors.mean(1)
        # A sum over no anchors still has a gradient, of zero, which every rank needs to take part in the step.
        return losses.sum() / max(len(losses), 1)


def _padded(rows: list[Tensor], value: float) -> Tensor:
    """(B, most rows, ...), with at least one row."""
    spare = rows[0].new_empty(1, *rows[0].shape[1:])
    return pad_sequence([*rows, spare], batch_first=True, padding_value=value)[:-1]


def _regions(anchors: Tensor, targets: Sequence[Targets]) -> tuple[Tensor, Tensor]:
    """Whether each anchor's centre is in the scan, and whether it is in an ignored box."""
    centres = (anchors[:, :3] + anchors[:, 3:]) / 2
    valid = torch.stack([target.valid for target in targets])[:, *centres.long().T]
    ignored = _padded([target.ignored for target in targets], torch.nan)[..., None]
    inside = (ignored[:, :, :3] <= centres.T) & (ignored[:, :, 3:] >= centres.T)
    return valid, inside.all(2).any(1)


def _near_misses(anchors: Tensor, boxes: Tensor) -> Tensor:
    """(B, N): the index of the box that each anchor fits nearly as well as any anchor does, or -1."""
    patches, most, _ = boxes.shape
    overlap = box_iou(boxes.flatten(0, 1), anchors).view(patches, most, -1)
    share, nearest = (overlap / overlap.amax(2, keepdim=True).clamp_min(1e-6)).max(1)
    first = torch.arange(0, patches * most, most, device=boxes.device)[:, None]
    return (first + nearest).where(share > _NEAR_MISS, -1)


def _highest(scores: Tensor, mask: Tensor, most: int, counts: Tensor | None = None) -> Tensor:
    """The part of `mask` with each patch's `most` highest scores, or with `counts` (B, 1) of those."""
    best = scores.masked_fill(~mask, -torch.inf).topk(min(most, mask.shape[1])).indices
    kept = mask.gather(1, best)
    if counts is not None:
        kept &= torch.arange(best.shape[1], device=best.device) < counts
    return torch.zeros_like(mask).scatter_(1, best, kept)


def _where(mask: Tensor, count: int) -> Tensor:
    return torch.nonzero_static(mask.flatten(), size=count)[:, 0]


def _focal_loss(positives: Tensor, classes: Tensor, negatives: Tensor, owners: Tensor, shape: torch.Size) -> Tensor:
    """`owners` are the positives' boxes, of `shape` (B, most boxes). Each box counts once."""
    losses = binary_cross_entropy_with_logits(positives, classes, reduction="none").sum(1)
    anchors_per_box = owners.new_zeros(shape.numel()).scatter_add_(0, owners, torch.ones_like(owners))
    total = (losses / anchors_per_box[owners]).sum() + (negatives.sigmoid() ** 2 * softplus(negatives)).sum()
    return total / anchors_per_box.count_nonzero().clamp_min(shape[0])


def _zoo_loss(positives: Tensor, classes: Tensor, negatives: Tensor, patches: int) -> Tensor:
    total = binary_cross_entropy_with_logits(positives, classes, reduction="sum") + softplus(negatives).sum()
    return total / max(positives.numel() + negatives.numel(), patches)
