"""Training batches, and the unfinished form in which a loader worker leaves some of the work to a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lungdet.detector.loss import Targets
from lungdet.preprocess.volume import scaled
from lungdet.records import Event
from lungdet.training.augment.acquisition import RandAcquisitiond
from lungdet.training.augment.resampling import sample_on_device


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
class RawPatch:
    """A patch in HU, before its intensity augmentation."""

    hu: Tensor  # the patch or, with `to_block`, the block of its scan that it is yet to be cut from
    to_block: np.ndarray | None
    targets: Targets  # with `to_block`, its mask is yet to be made too
    spacing_mm: np.ndarray
    seed: int  # of its intensity augmentation


@dataclass(frozen=True)
class RawBatch:
    """One step's raw patches, with what `finished` needs to make a `Batch` of them."""

    patches: list[RawPatch]
    scan_ids: list[str]
    events: list[Event]
    patch_size: Sequence[int]
    window_hu: tuple[float, float]
    acquisition: RandAcquisitiond | None

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `function` applied to each tensor."""
        patches = [replace(one, hu=function(one.hu), targets=one.targets.map(function)) for one in self.patches]
        return replace(self, patches=patches)

    def pin_memory(self) -> Self:
        """A DataLoader calls this."""
        return self.map(Tensor.pin_memory)

    def finished(self, device: torch.device) -> Batch:
        """Resample and augment on `device`, without waiting for it."""
        images, targets = [], []
        for patch in self.patches:
            hu = patch.hu.to(device, non_blocking=True)
            target = patch.targets.to(device)
            if patch.to_block is not None:
                hu, valid = sample_on_device(hu, patch.to_block, self.patch_size)
                target = replace(target, valid=valid)
            if self.acquisition:
                hu = self.acquisition.apply(hu, patch.spacing_mm, np.random.default_rng(patch.seed), self.window_hu)
            images.append(hu)
            targets.append(target)
        padding = ~torch.stack([target.valid for target in targets])
        stacked = scaled(torch.stack(images), self.window_hu).masked_fill_(padding, 0)
        return Batch(stacked[:, None], targets, self.scan_ids, self.events)
