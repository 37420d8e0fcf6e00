"""Running a list of scans: every scan gets a result, and no scan ends the run.

Nothing here imports MONAI, which would take longer than a scan does.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lungdet import distributed
from lungdet.errors import LungdetError, root_cause, traceback_without_message
from lungdet.inference.memory import release_freed_memory
from lungdet.inference.pipeline import Pipeline, preprocess, searched_part
from lungdet.inference.threads import two_at_once
from lungdet.inference.transforms import Transform
from lungdet.labels.checks import box_problems
from lungdet.labels.common import LabelOptions
from lungdet.labels.study import cases_from_entries
from lungdet.preprocess.cache import ScanCache
from lungdet.records import Case, Event, Result, Scan, ScanProfile
from lungdet.scans.reading import read_scan
from lungdet.scoring.evaluation import Evaluation, evaluate
from lungdet.settings import restore_hashes

log = logging.getLogger(__name__)


class Processed(dict[str, Any]):
    """The output of `ScanLoop._process`, where the loader has already run that."""


Item = tuple[Case, dict[str, Any] | Result]


def identity_collate(item: Any) -> Any:
    return item


def as_cases(
    data: Sequence[Case | Mapping], dataset_dir: str | Path | None, options: LabelOptions | None
) -> list[Case]:
    """Programs that host a bundle give it the entries of a data list."""
    cases = [item for item in data if isinstance(item, Case)]
    entries = [_with_path_restored(item) for item in data if not isinstance(item, Case)]
    return cases + (cases_from_entries(entries, Path(dataset_dir or "."), options or LabelOptions()) if entries else [])


def _with_path_restored(entry: Any) -> Any:
    is_path = isinstance(entry, Mapping) and isinstance(entry.get("image"), str)
    return {**entry, "image": restore_hashes(entry["image"])} if is_path else entry


class ScanDataset(Dataset):
    """Reads, checks and preprocesses whole scans. An item that cannot be prepared is its `failed` result instead.

    Args:
        data: Cases, or the entries of a data list.
        transform: The preprocessing. It gets a dictionary whose `image` is the scan's path.
        dataset_dir: The folder that the entries' paths are relative to.
        label_options: How to read the label files that entries name.
        cache: Where resampled scans are kept, for scans that are read again and again.
        cached: False reads every scan from its file, even with a `cache`.
    """

    def __init__(
        self,
        data: Sequence[Case | Mapping],
        transform: Transform,
        *,
        dataset_dir: str | Path | None = None,
        label_options: LabelOptions | None = None,
        cache: ScanCache | None = None,
        cached: bool = True,
    ) -> None:
        if not callable(transform):
            raise LungdetError(f"preprocessing is a {type(transform).__name__}. Give a transform, such as a Compose.")
        self.cases = as_cases(data, dataset_dir, label_options)
        self.pending = list(self.cases)  # what this rank has yet to do
        self.transform, self.cache = transform, cache if cached else None
        self.keeps_scans = False  # whether an item also has the `scan` as it was acquired, for measuring
        self.profile: ScanProfile | None = None  # what scans are checked against, if not a human chest

    def __len__(self) -> int:
        return len(self.pending)

    def __getitem__(self, index: int) -> Item:
        case = self.pending[index]
        try:
            cache = None if self.keeps_scans else self.cache
            scan = cache.load(case.source).scan if cache else read_scan(case.source, self.profile)
            misfits = box_problems(case, scan.hu.shape, scan.affine) if len(case.nodules) else []
            scan = replace(scan, events=(*scan.events, *(replace(event, status="ok") for event in misfits)))
        except Exception as error:
            return case, _failure(case, "unreadable_scan", error)
        try:
            return case, self.prepare(case, scan)
        except Exception as error:
            return case, _failure(case, "preprocessing_failed", error)

    def prepare(self, case: Case, scan: Scan) -> dict[str, Any]:
        return preprocess(self.transform, case.source, scan) | ({"scan": scan} if self.keeps_scans else {})


class ScanLoader(DataLoader):
    """Reads the next scan in a thread while the current one is in the network, or runs two scans at once.

    Args:
        dataset: A `ScanDataset`.
        num_workers: Processes that read scans; 0 reads them in this one.
    """

    dataset: ScanDataset

    def __init__(self, dataset: ScanDataset, num_workers: int = 0) -> None:
        if not isinstance(dataset, ScanDataset):
            raise LungdetError(
                f"dataset is a {type(dataset).__name__}, which gives an unreadable scan no status. "
                "Keep lungdet.ScanDataset, and override its data or the preprocessing."
            )
        super().__init__(dataset, batch_size=None, collate_fn=identity_collate, num_workers=num_workers)
        self.process: Callable[..., dict[str, Any]] | None = None  # if it is safe to run for two items at once

    def __iter__(self) -> Iterator[Item]:  # type: ignore[override]
        if (process := self.process) and len(self) > 1 and torch.get_num_threads() > 1:
            return two_at_once(lambda item: (item[0], Processed(process(*item))), super().__iter__(), len(self))
        return self._prefetched()

    def _prefetched(self) -> Iterator[Item]:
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


class ScanLoop:
    """After `run`, every rank has all `results`, in the dataset's order. Scans that are in `done` are not run."""

    def __init__(self, loader: ScanLoader) -> None:
        self.loader = loader
        self.done: dict[str, Result] = {}
        self.results: list[Result] = []
        self.evaluation: Evaluation | None = None
        self.after_scan: Callable[[dict[str, Any]], None] | None = None
        self.score: Callable[[list[Result]], Evaluation] | None = None

    @property
    def cases(self) -> list[Case]:
        return self.loader.dataset.cases

    def run(self) -> None:
        self._start()
        for item in self.loader:
            self._record(self._process(*item))
        self._finish()

    def _result(self, case: Case, data: dict[str, Any]) -> tuple[Result, str]:
        """The result of one scan, and for the log what was searched."""
        raise NotImplementedError

    def _start(self) -> None:
        mine = distributed.shard(self.cases)
        self.loader.dataset.pending = [case for case in mine if case.source.scan_id not in self.done]

    def _process(self, case: Case, data: dict[str, Any] | Result) -> dict[str, Any]:
        if isinstance(data, Processed):
            taken = dict(data)
            data.clear()  # the loader's caller holds `data` while it waits for the next scan
            return taken
        if isinstance(data, Result):
            return {"pred": data, "searched": "nothing", "seconds": 0.0, "scan": None}
        start = time.monotonic()
        try:
            result, searched = self._result(case, data)
        except Exception as error:
            result, searched = _failure(case, "detection_failed", error), "nothing"
        # Taken out of `data`, which the loader's caller holds while the next scan is read.
        return {
            "pred": result,
            "searched": searched,
            "seconds": time.monotonic() - start,
            "scan": data.pop("scan", None),
        }

    def _record(self, output: dict[str, Any]) -> None:
        self.done[output["pred"].source.scan_id] = output["pred"]
        if self.after_scan:
            self.after_scan(output)
        del output["scan"]
        release_freed_memory()

    def _finish(self) -> None:
        self.loader.process = None
        mine = [self.done[case.source.scan_id] for case in distributed.shard(self.cases)]
        by_id = {result.source.scan_id: result for result in distributed.all_gather(mine)}
        self.results, self.done = [by_id[case.source.scan_id] for case in self.cases], {}
        self.evaluation = self.score(self.results) if self.score and self.cases else None


class Cohort(ScanLoop):
    """Detects in each scan, and scores the results if the scans are `labelled`."""

    def __init__(self, pipeline: Pipeline, loader: ScanLoader, *, labelled: bool = True) -> None:
        ScanLoop.__init__(self, loader)
        self.pipeline, self.labelled = pipeline, labelled
        if labelled:
            self.score = lambda results: evaluate(results, self.cases, resamples=0)

    def _start(self) -> None:
        self.pipeline = self.pipeline.refreshed()
        self.loader.dataset.keeps_scans = self.pipeline.measuring is not None
        self.loader.dataset.profile = self.pipeline.network.recipe.profile
        self.loader.process = self._process if self._allows_two_at_once() else None
        super()._start()

    def _allows_two_at_once(self) -> bool:
        return type(self.loader) is ScanLoader and self.pipeline.runs_two_at_once

    def _result(self, case: Case, data: dict[str, Any]) -> tuple[Result, str]:
        return self.pipeline.detect(case.source, data), searched_part(data)


def _failure(case: Case, kind: str, error: Exception) -> Result:
    cause = root_cause(error)
    message = str(cause)
    if not isinstance(cause, LungdetError):
        log.error("%s", traceback_without_message(cause))
        message = f"{type(cause).__name__}: {cause}"
    named = message if str(case.source.path) in message else f"{case.source.path}: {message}"
    return Result(case.source, events=(Event(kind, named, "failed"),))
