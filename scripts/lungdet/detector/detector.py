"""From a prepared volume to boxes: selection, NMS and the checks for degenerate output."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from lungdet.anatomy.window import check_window, share_within, sparse_values
from lungdet.detector.cpu.compact import SlabbedCompact, has_hooks, is_plain_compact_on_cpu
from lungdet.detector.cpu.convolutions import use_fast_convolutions
from lungdet.detector.cpu.threads import stop_if_cancelled
from lungdet.detector.degeneracy import MIN_SIDE, ScoreSummary, box_faults, input_response_faults, score_faults
from lungdet.detector.inferer import LevelOutput, WindowInferer, run_monai_inferer
from lungdet.detector.network import DetectionNetwork, RetinaNet, inference_copy, level_outputs, nonfinite_entries
from lungdet.devices import autocast, is_out_of_memory
from lungdet.ops import nms, select_boxes
from lungdet.records import Event

SCORE_THRESHOLD, CANDIDATES_PER_LEVEL, MAX_DETECTIONS = 0.02, 1000, 300  # the model zoo's
_QUIET_LOGIT = math.log(SCORE_THRESHOLD / (1 - SCORE_THRESHOLD)) - 0.1  # safely under it in any precision
_SHRINKS = (1, 2, 4)
_ROUNDING = 1e-4  # of a clipped value, once an ensemble has rescaled it


@dataclass(frozen=True)
class Detections:
    """Corner boxes in voxels, best first, and what went wrong on the way to them."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    events: tuple[Event, ...]

    @property
    def faults(self) -> list[Event]:
        """The events that make the output degenerate."""
        return [event for event in self.events if event.status == "degenerate"]

    def with_event(self, event: Event) -> Self:
        """A copy whose first event is `event`."""
        return replace(self, events=(event, *self.events))


class Detector:
    """Runs a frozen copy of `network`. `inferer` is a `WindowInferer`, or one of MONAI's."""

    def __init__(self, network: DetectionNetwork, inferer: Any = None) -> None:
        self.recipe = network.recipe
        self.inferer = inferer or WindowInferer()
        # Folding and bounded activations can both turn an infinite weight into a finite, meaningless output.
        self.nonfinite_weights = nonfinite_entries(network.state_dict())
        self.network = self.fast_network = inference_copy(network)
        self.device = next(network.parameters()).device
        tiled = isinstance(self.inferer, WindowInferer) and not self.inferer.blends(self.recipe)
        if tiled and isinstance(self.network, RetinaNet):
            self.network.skip_boxes_below = _QUIET_LOGIT
            if is_plain_compact_on_cpu(network):
                self.fast_network = SlabbedCompact(self.network)
            elif self.device.type == "cpu" and not self.recipe.custom_network and not has_hooks(network):
                use_fast_convolutions(self.network)

    def __call__(self, image: Tensor, precision: str = "fp32") -> Detections:
        """`image` is (X, Y, Z), scaled to 0..1. Output that is degenerate in another precision is retried in fp32."""
        found = self._in_any_precision(image, precision)
        if not self.recipe.window_share:
            return found
        share = share_within(sparse_values(image.detach().cpu().numpy()), (_ROUNDING, 1 - _ROUNDING))
        unseen = check_window(share, self.recipe.window_share, self.recipe.window_hu, "The scan")
        return replace(found, events=(*unseen, *found.events))

    def _in_any_precision(self, image: Tensor, precision: str) -> Detections:
        found = self._within_memory(image, precision)
        weights_are_usable = not self.nonfinite_weights and not self.recipe.nothing_learnt
        if not found.faults or precision == "fp32" or not weights_are_usable:
            return found
        fault = found.faults[0]
        found = self._within_memory(image, "fp32")
        if any(event.is_error for event in found.events):
            return found
        message = f"{precision} gave {fault.kind.replace('_', ' ')}, fp32 did not. If it recurs, use --precision fp32."
        return found.with_event(Event("precision_rerun", message, "recovered", fault.details))

    def _within_memory(self, image: Tensor, precision: str) -> Detections:
        shrinks = _SHRINKS if isinstance(self.inferer, WindowInferer) else (1,)
        for shrink in shrinks:
            try:
                found = self._detect(image, precision, shrink)
            except Exception as error:
                if is_out_of_memory(error):
                    continue
                raise
            if shrink == 1:
                return found
            message = f"Memory ran out, so the windows' sides were divided by {shrink}. Lower the window size to match."
            return found.with_event(Event("smaller_windows", message, "recovered", {"divisor": shrink}))
        failure = Event("out_of_memory", "Memory ran out even with small windows. Free the GPU.", "failed")
        return Detections(torch.zeros(0, 6), torch.zeros(0), torch.zeros(0, dtype=torch.long), (failure,))

    @torch.inference_mode()
    def _detect(self, image: Tensor, precision: str, shrink: int) -> Detections:
        selections: list[list] = [[] for _ in self.recipe.strides]
        summaries = []
        for output in self._outputs(image, precision, shrink):
            summaries.append(ScoreSummary.of(output.logits))
            selection = select_boxes(
                output.logits,
                output.deltas,
                output.grid,
                threshold=SCORE_THRESHOLD,
                max_boxes=CANDIDATES_PER_LEVEL,
                image_size=tuple(image.shape),
            )
            selections[output.level].append(selection)
        nonfinite = torch.stack([torch.stack([s.nonfinite for s in level]).sum() for level in selections]).tolist()
        boxes, scores, labels = (torch.cat(column).cpu() for column in zip(*map(_best, selections), strict=True))

        sides = boxes[:, 3:] - boxes[:, :3]
        faults = self._nonfinite_faults(nonfinite) or score_faults(summaries) or list(self._weights_faults)
        faults += box_faults(sides, scores, image.shape, self.recipe)
        thick_enough = (sides >= MIN_SIDE).all(1)
        boxes, scores, labels = (column[thick_enough].to(self.device) for column in (boxes, scores, labels))
        kept = nms(boxes, scores, self.recipe.nms_iou, labels=labels, max_boxes=MAX_DETECTIONS)
        return Detections(boxes[kept].cpu(), scores[kept].cpu(), labels[kept].cpu(), tuple(faults))

    def _outputs(self, image: Tensor, precision: str, shrink: int) -> Iterator[LevelOutput]:
        predict = partial(self._predict, precision)
        if isinstance(self.inferer, WindowInferer):
            return self.inferer(image, predict, self.recipe, shrink)
        return run_monai_inferer(self.inferer, image, predict, self.recipe, getattr(self.inferer, "roi_size", 0))

    def _predict(self, precision: str, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        stop_if_cancelled()
        with autocast(self.device, precision):
            return level_outputs(self.fast_network, images.to(self.device))

    @cached_property
    def _weights_faults(self) -> list[Event]:
        if self.recipe.nothing_learnt:
            message = (
                "These weights found none of their validation nodules in training, so their result means nothing. "
                "Train for longer, or use other weights."
            )
            return [Event("nothing_learnt", message, "degenerate")]
        return input_response_faults(self.network)

    def _nonfinite_faults(self, per_level: list[int]) -> list[Event]:
        if names := self.nonfinite_weights:
            message = f"The weights hold NaN or infinity, first in {names[0]}. Use an earlier checkpoint."
            return [Event("nonfinite_weights", message, "degenerate", {"entries": len(names), "levels": per_level})]
        if any(per_level):
            message = f"{sum(per_level)} anchors gave NaN or infinity. The weights have diverged: use earlier ones."
            return [Event("nonfinite_output", message, "degenerate", {"levels": per_level})]
        return []


def _best(selections: Sequence) -> tuple[Tensor, Tensor, Tensor]:
    """One level's best candidates over all windows."""
    boxes = torch.cat([selection.boxes for selection in selections])
    scores = torch.cat([selection.scores for selection in selections])
    labels = torch.cat([selection.labels for selection in selections])
    order = scores.argsort(descending=True, stable=True)[:CANDIDATES_PER_LEVEL]
    return boxes[order], scores[order], labels[order]
