"""Running a list of scans: every scan gets a result, and no scan ends the run.

Nothing here imports MONAI, which would take longer than a scan does.
"""

import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import torch

from lungdet import distributed
from lungdet.cohort.loading import Item, Request, ScanLoader, failure
from lungdet.detector.cpu.memory import release_freed_memory
from lungdet.detector.cpu.threads import ahead, prefetched, two_at_once
from lungdet.pipeline.pipeline import Pipeline, searched_part
from lungdet.records import Case, Result
from lungdet.scoring.evaluation import Evaluation, evaluate

_MOST_READERS = 4  # each holds a scan, and they share the interpreter with the thread that drives the GPU


class ScanOutput(dict[Any, Any]):
    """One scan's `pred`, what was `searched`, the `seconds` that it took, and the `scan` if that was kept."""

    def __missing__(self, key: object) -> None:
        # Stock loggers look for a loss in `output[0]`. None means that there is nothing to log.
        if key != 0:
            raise KeyError(key)


class ScanLoop:
    """After `run`, every rank has all `results`, in the dataset's order. Scans that are in `done` are not run."""

    def __init__(self, loader: ScanLoader) -> None:
        self.loader = loader
        self.done: dict[str, Result] = {}
        self.results: list[Result] = []
        self.evaluation: Evaluation | None = None
        self.after_scan: Callable[[ScanOutput], None] | None = None
        self.score: Callable[[list[Result]], Evaluation] | None = None

    @property
    def cases(self) -> list[Case]:
        """Those of all ranks."""
        return self.loader.dataset.cases

    def run(self) -> None:
        """Give every case its result."""
        with closing(self._steps(self._pending())) as steps:
            for step in steps:
                self._record(self._output(step))
        self._finish()

    def _request(self, case: Case) -> Request:
        return Request(case, keep_scan=True)

    def _result(self, case: Case, data: dict[str, Any]) -> tuple[Result, str]:
        """The result of one scan, and for the log what was searched."""
        raise NotImplementedError

    def _allows_two_at_once(self) -> bool:
        return False

    def _readers(self) -> int:
        return 1

    def _pending(self) -> list[Case]:
        return [case for case in distributed.shard(self.cases) if case.source.scan_id not in self.done]

    def _steps(self, cases: list[Case]) -> Generator[Item | ScanOutput, None, None]:
        """Finished outputs where two scans run at once. Otherwise items, of which the next is read meanwhile."""
        requests = [self._request(case) for case in cases]
        if len(cases) > 1 and torch.get_num_threads() > 1 and self._allows_two_at_once():
            yield from two_at_once(self._output, self.loader.load(requests), len(cases))
        elif (readers := self._readers()) > 1:
            yield from ahead(self.loader.dataset.load, requests, readers)
        else:
            yield from prefetched(self.loader.load(requests))

    def _output(self, step: Item | ScanOutput) -> ScanOutput:
        if isinstance(step, ScanOutput):
            return step
        case, data = step
        if isinstance(data, Result):
            return ScanOutput(pred=data, searched="nothing", seconds=0.0, scan=None)
        start = time.monotonic()
        try:
            result, searched = self._result(case, data)
        except Exception as error:
            result, searched = failure(case, "detection_failed", error), "nothing"
        scan = data.pop("scan", None)  # the caller holds `data` while the next scan is read
        return ScanOutput(pred=result, searched=searched, seconds=time.monotonic() - start, scan=scan)

    def _record(self, output: ScanOutput) -> None:
        self.done[output["pred"].source.scan_id] = output["pred"]
        if self.after_scan:
            self.after_scan(output)
        del output["scan"]
        release_freed_memory()

    def _finish(self) -> None:
        mine = [self.done[case.source.scan_id] for case in distributed.shard(self.cases)]
        by_id = {result.source.scan_id: result for result in distributed.all_gather(mine)}
        self.results = [by_id[case.source.scan_id] for case in self.cases]
        self.done = {}
        self.evaluation = self.score(self.results) if self.score and self.cases else None


class Cohort(ScanLoop):
    """Detects in each scan, and scores the results if the scans are `labelled`."""

    def __init__(self, pipeline: Pipeline, loader: ScanLoader, *, labelled: bool = True) -> None:
        ScanLoop.__init__(self, loader)
        self.pipeline, self.labelled = pipeline, labelled
        if labelled:
            self.score = lambda results: evaluate(results, self.cases, resamples=0)

    def _request(self, case: Case) -> Request:
        return Request(case, self.pipeline.network.recipe.profile, self.pipeline.needs_scan)

    def _allows_two_at_once(self) -> bool:
        return self.pipeline.runs_two_at_once

    def _readers(self) -> int:
        """A GPU would wait for one reader. On a CPU the network has better use for the cores."""
        if next(self.pipeline.network.parameters()).is_cpu or not self.loader.is_thread_safe:
            return 1
        return min(torch.get_num_threads() // 2, _MOST_READERS)

    def _result(self, case: Case, data: dict[str, Any]) -> tuple[Result, str]:
        return self.pipeline.detect(case.source, data), searched_part(data)
