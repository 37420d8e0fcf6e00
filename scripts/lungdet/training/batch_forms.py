"""Training batches, and the unfinished form in which a loader worker leaves some of the work to a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lungdet.detector.loss import Targets
from lungdet.preprocess.volume import scaled
from lungdet.records import Event
from lungdet.training.augment.acquisition import Acquisition, acquired
from lungdet.training.augment.resampling import Block, sample_batch


@dataclass(frozen=True)
class Batch:
    """One step's patches, scaled to 0..1 and ready for the network."""

    images: Tensor  # (B, 1, X, Y, Z)
    targets: list[Targets]
    scan_ids: list[str]
    events: list[Event]  # scans that could no longer be read

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `function` applied to each tensor."""
        return replace(self, images=function(self.images), targets=[one.map(function) for one in self.targets])

    def pin_memory(self) -> Self:
        """A DataLoader calls this."""
        return self.map(Tensor.pin_memory)


@dataclass(frozen=True)
class RawBatch:
    """One step's patches, yet to be cut from their scans and to get their intensity augmentation."""

    values: Tensor | None  # the blocks, end to end; None if they are the scans that the device keeps
    blocks: list[Block]
    boxes: Tensor  # these three are all patches' in a row, so that each is one copy
    labels: Tensor
    ignored: Tensor
    box_counts: list[int]
    ignored_counts: list[int]
    acquisitions: list[Acquisition]
    scan_ids: list[str]
    events: list[Event]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `function` applied to each tensor."""
        tensors: dict[str, Any] = {name: function(one) for name, one in vars(self).items() if torch.is_tensor(one)}
        return replace(self, **tensors)

    def pin_memory(self) -> Self:
        """A DataLoader calls this."""
        return self.map(Tensor.pin_memory)

    def finished(self, scans: Tensor, patch_size: Sequence[int], window_hu: tuple[float, float]) -> Batch:
        """Resample and augment all patches at once, on the device of `scans` and without waiting for it."""
        moved = self.map(lambda value: value.to(scans.device, non_blocking=True))
        hu, valid = sample_batch(scans if moved.values is None else moved.values, self.blocks, patch_size)
        images = scaled(acquired(hu, self.acquisitions), window_hu).masked_fill_(~valid, 0)
        boxes, labels = moved.boxes.split(self.box_counts), moved.labels.split(self.box_counts)
        targets = map(Targets, boxes, labels, moved.ignored.split(self.ignored_counts), valid)
        return Batch(images[:, None], list(targets), self.scan_ids, self.events)
