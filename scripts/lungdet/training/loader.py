"""The loader of training batches."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Sampler, get_worker_info

from lungdet.devices import choose_device
from lungdet.errors import LungdetError
from lungdet.training import workers
from lungdet.training.batch_forms import Batch, RawBatch
from lungdet.training.batches import PatchDataset

_PREFETCH = 2


class _Steps(Sampler[int]):
    """The steps from `first` on. They do not end with the epoch, so that workers go on to the next one's."""

    def __init__(self, dataset: PatchDataset) -> None:
        self.dataset, self.first = dataset, 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        return itertools.count(self.first)


class PatchLoader(DataLoader):
    """Loads a `PatchDataset` in order, from where the trainer stands to the end of that epoch.

    Workers live on between epochs, and restart only to get newly mined negatives.

    Args:
        dataset: A `PatchDataset`.
        num_workers: Processes that make batches. By default none on a CPU, and for a GPU all but one of the rank's
            cores, up to 16 and as far as shared memory allows.
        prefetch_factor: Batches that each worker makes ahead.
        device: The trainer's. Batches for a GPU are in pinned memory.
        augment_on_device: Leave cutting and the intensity augmentation to `device`, and paste in a quicker way.
            By default only for a GPU.
    """

    dataset: PatchDataset
    sampler: _Steps

    def __init__(
        self,
        dataset: PatchDataset,
        num_workers: int | None = None,
        prefetch_factor: int | None = None,
        device: str | torch.device = "auto",
        augment_on_device: bool | None = None,
    ) -> None:
        if not isinstance(dataset, PatchDataset):
            raise LungdetError(
                f"train#dataset is a {type(dataset).__name__}, with which a run could not resume. Keep "
                "lungdet.PatchDataset, and override its data or train#random_transforms."
            )
        self.device = choose_device(device)
        prefetch = prefetch_factor or _PREFETCH
        on_gpu = self.device.type == "cuda"
        if augment_on_device is None:
            augment_on_device = self.device.type != "cpu"
        self._scans = (dataset.for_gpu() if augment_on_device else torch.empty(0)).to(self.device)
        count = workers.choose_workers(num_workers, on_gpu=on_gpu, batch_bytes=dataset.batch_bytes, prefetch=prefetch)
        self.shield = workers.SignalShield()
        self.steps_done: Callable[[], int] = lambda: 0
        self._batches: Any = None
        self._next_step = 0
        self._mined = dict(dataset.mined)
        super().__init__(
            dataset,
            batch_size=None,
            sampler=_Steps(dataset),
            collate_fn=_shared,
            num_workers=count,
            prefetch_factor=prefetch if count else None,
            persistent_workers=count > 0,
            multiprocessing_context=workers.start_method() if count else None,
            worker_init_fn=self.shield,
            pin_memory=on_gpu,
        )

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        first = self.steps_done()
        for step in range(first, (first // len(self) + 1) * len(self)):
            if self._batches is None or step != self._next_step or self._mining_changed():
                self._start(step)
            batch = next(self._batches)
            self._next_step = step + 1
            if isinstance(batch, LungdetError):
                raise batch
            if isinstance(batch, RawBatch):
                batch = batch.finished(self._scans, self.dataset.patch_size, self.dataset.recipe.window_hu)
            yield batch

    def close(self) -> None:
        """End the workers. The next iteration starts new ones."""
        if self._batches is not None and self.num_workers:
            self._batches._shutdown_workers()  # torch does so only when the last reference goes, traceback and all
        self._batches = self._iterator = None

    def _start(self, step: int) -> None:
        self.close()
        self.sampler.first = step
        self._mined = dict(self.dataset.mined)
        with workers.signals_deferred():
            self._batches = super().__iter__()

    def _mining_changed(self) -> bool:
        now = self.dataset.mined
        return now.keys() != self._mined.keys() or any(now[case] is not self._mined[case] for case in now)


def _shared(batch: Any) -> Batch | RawBatch | LungdetError:
    """Torch would move the batch to shared memory in a thread, whose failure leaves the trainer waiting for ever."""
    if get_worker_info() is None:
        return batch
    try:
        return batch.map(torch.Tensor.share_memory_)
    except RuntimeError as error:
        return LungdetError(
            f"A loader worker ran out of shared memory in {workers.SHARED_MEMORY} ({str(error).splitlines()[0]}). "
            f"{workers.SHARED_MEMORY_REMEDY} Then continue with --resume True."
        )
