"""Checks for degenerate output: constant or saturated scores, collapsed or absurd boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lungdet.detector.network import DetectionNetwork, level_outputs
from lungdet.detector.recipe import Recipe
from lungdet.records import Event

_MIN_SPREAD = 1e-4  # of the logits over a scan
_MIN_RESPONSE = 1e-6  # of the logits, to noise; an untrained `compact` gives about 3e-4
_MIN_BEST_LOGIT = -20.0  # a score of 2e-9
_MAX_FIRING = 0.25  # the share of anchors that score over 0.5; a 30 mm nodule in a 50 mm cube fills 0.11
MIN_SIDE = 1.0  # in voxels; thinner boxes are dropped, as in MONAI
_RETRAIN = "Use other weights, or train again with a lower --learning_rate."


@dataclass(frozen=True)
class ScoreSummary:
    """A summary of the logits in some part of a scan. It stays on the device until `score_faults` reads it."""

    anchors: int
    firing: Tensor
    spread: Tensor
    best: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        """From one level's (channels, X, Y, Z) logits."""
        # Channel by channel: the biases differ even when the input makes no difference.
        low, high = (extreme((1, 2, 3)).float() for extreme in (logits.amin, logits.amax))
        return cls(logits.numel(), (logits > 0).sum(), (high - low).max(), high.max())


def score_faults(parts: Sequence[ScoreSummary]) -> list[Event]:
    """Constant or saturated scores. Non-finite ones compare as false here, and are counted elsewhere."""
    anchors = sum(part.anchors for part in parts)
    firing = int(sum(part.firing for part in parts))
    spread = float(torch.stack([part.spread for part in parts]).max())
    best = float(torch.stack([part.best for part in parts]).max())
    if firing > _MAX_FIRING * anchors:
        message = f"{firing} of {anchors} anchors score over 0.5. {_RETRAIN}"
        return [Event("saturated_scores", message, "degenerate", {"anchors": anchors, "firing": firing})]
    if best < _MIN_BEST_LOGIT:
        message = f"All {anchors} anchors score 0. {_RETRAIN}"
        return [Event("saturated_scores", message, "degenerate", {"anchors": anchors, "firing": 0})]
    if spread < _MIN_SPREAD:
        message = f"All {anchors} anchors have the same score. Check that the scan shows a chest. {_RETRAIN}"
        return [Event("constant_scores", message, "degenerate", {"anchors": anchors})]
    return []


@torch.no_grad()
def input_response_faults(network: DetectionNetwork) -> list[Event]:
    """Whether a network in evaluation mode ignores its input. Its scores would still vary near a scan's edges."""
    noise = torch.rand([2 * side for side in network.recipe.multiple], generator=torch.Generator().manual_seed(0))
    images = torch.stack([noise, torch.zeros_like(noise)])[:, None].to(next(network.parameters()).device)
    first, second = level_outputs(network, images)[0][0]
    if (first - second).abs().max() < _MIN_RESPONSE:
        return [Event("constant_scores", f"The network gives noise and air the same scores. {_RETRAIN}", "degenerate")]
    return []


def box_faults(sides: Tensor, scores: Tensor, shape: Sequence[int], recipe: Recipe) -> list[Event]:
    """Collapsed or absurd candidates, if most are, or if the best one is and scores over 0.5."""
    too_long = (sides * torch.tensor(recipe.spacing_mm) > recipe.longest_box_mm).any(1)
    fills_scan = (sides >= 0.99 * torch.tensor(shape)).all(1)
    kinds = {
        "collapsed_boxes": ((sides < MIN_SIDE).any(1), "have no size, or lie outside the scan"),
        "absurd_boxes": (too_long | fills_scan, f"fill the scan, or are over {recipe.longest_box_mm:.0f} mm long"),
    }
    events = []
    for kind, (bad, what) in kinds.items():
        count = int(bad.sum())
        if count > max(2, len(bad) / 2) or (count and bad[scores.argmax()] and scores.max() > 0.5):
            message = f"{count} of {len(bad)} candidate boxes {what}. {_RETRAIN}"
            events.append(Event(kind, message, "degenerate", {"boxes": count, "candidates": len(bad)}))
    return events
