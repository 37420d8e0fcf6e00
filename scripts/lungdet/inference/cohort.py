"""Running a list of scans: every scan gets a result, and no scan ends the run.

Nothing here imports MONAI, which would take longer than a scan does.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, Dataset

from lungdet import distributed
from lungdet.devices import choose_device, choose_precision
from lungdet.errors import LungdetError
from lungdet.inference.detector import Detector
from lungdet.inference.inferer import infer, prepare
from lungdet.labels.checks import box_problems
from lungdet.model.network import RetinaNet
from lungdet.preprocess.volume import Volume
from lungdet.records import Case, Event, Result
from lungdet.scans.reading import read_scan
from lungdet.settings import Settings
from lungdet.training.intake import as_cases, scan_cache


def as_it_is(item: Any) -> Any:
    return item


class ScanDataset(Dataset):
    """Each item is a volume for the network or, where the scan cannot be read, its result already."""

    def __init__(
        self, data: Sequence[Case | Mapping], settings: Settings, network: RetinaNet, *, cached: bool = False
    ) -> None:
        self.cases = as_cases(data, settings)
        self.pending = list(self.cases)  # what this rank has yet to do
        self.recipe, self.crop = network.recipe, settings.crop_to_lungs
        self.cache = scan_cache(settings, self.recipe) if cached else None

    def __len__(self) -> int:
        return len(self.pending)

    def __getitem__(self, index: int) -> tuple[Case, Volume | Result]:
        case = self.pending[index]
        try:
            scan = self.cache.load(case.source).scan if self.cache else read_scan(case.source)
            misfits = box_problems(case, scan.hu.shape, scan.affine) if len(case.nodules) else []
            scan = replace(scan, events=(*scan.events, *(replace(event, status="ok") for event in misfits)))
            return case, prepare(scan, self.recipe, crop=self.crop)
        except Exception as error:
            return case, _failure(case, "unreadable_scan", error)


class ScanLoader(DataLoader):
    """Reads the next scan in a thread while this one is in the network."""

    dataset: ScanDataset

    def __init__(self, dataset: ScanDataset, num_workers: int = 0) -> None:
        super().__init__(dataset, batch_size=None, collate_fn=as_it_is, num_workers=num_workers)

    def __iter__(self) -> Iterator[tuple[Case, Volume | Result]]:  # type: ignore[override]
        items = super().__iter__()

        def read_next() -> Future:
            # A thread for each scan: while a second one holds an OpenMP team, the network's runs far slower.
            reader = ThreadPoolExecutor(1)
            future = reader.submit(next, items, None)
            reader.shutdown(wait=False)
            return future

        coming = read_next()
        while (item := coming.result()) is not None:
            coming = read_next()
            yield item


class Cohort:
    """After `run`, every rank has all `results`, in the dataset's order. Scans that are in `done` are not run."""

    def __init__(
        self,
        settings: Settings,
        network: RetinaNet,
        loader: ScanLoader,
        window: Sequence[int] | None = None,
        *,
        labelled: bool = True,
        inferer: Any = infer,
    ) -> None:
        self.device = choose_device(settings.device)
        self.settings, self.network, self.loader = settings, network.to(self.device), loader
        self.window, self.labelled, self.inferer = window, labelled, inferer
        self.done: dict[str, Result] = {}
        self.after_scan: Callable[[dict[str, Any]], None] = lambda output: None

    @cached_property
    def precision(self) -> str:
        """Chosen on first use, as in training the trainer sets it."""
        return choose_precision(self.settings, self.device)

    @property
    def cases(self) -> list[Case]:
        return self.loader.dataset.cases

    def new_detector(self) -> Detector:
        return Detector(self.network, window=self.window, exact=not self.settings.crop_to_lungs)

    def run(self) -> None:
        self.detector = self.new_detector()
        mine = distributed.shard(self.cases)
        self.loader.dataset.pending = [case for case in mine if case.source.scan_id not in self.done]
        if len(self.loader):
            self._run_pending()
        done = {
            result.source.scan_id: result
            for result in distributed.all_gather([self.done[c.source.scan_id] for c in mine])
        }
        self.results, self.done = [done[case.source.scan_id] for case in self.cases], {}

    def _run_pending(self) -> None:
        for case, volume in self.loader:
            self._keep(self._examine(case, volume))

    def _examine(self, case: Case, volume: Volume | Result) -> dict[str, Any]:
        if isinstance(volume, Result):
            return {"pred": volume, "searched": "nothing", "seconds": 0.0}
        start = time.monotonic()
        try:
            result = self.inferer(self.detector, case.source, volume, self.precision)
        except Exception as error:
            result = _failure(case, "detection_failed", error)
        return {"pred": result, "searched": volume.note, "seconds": time.monotonic() - start}

    def _keep(self, output: dict[str, Any]) -> None:
        self.done[output["pred"].source.scan_id] = output["pred"]
        self.after_scan(output)


def _failure(case: Case, kind: str, error: Exception) -> Result:
    message = str(error) if isinstance(error, LungdetError) else f"{type(error).__name__}: {error}"
    named = message if str(case.source.path) in message else f"{case.source.path}: {message}"
    return Result(case.source, events=(Event(kind, named, "failed"),))
