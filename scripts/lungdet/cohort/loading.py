"""Reading and preprocessing the scans of a cohort. One that fails becomes its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError, describe
from lungdet.labels.checks import box_problems
from lungdet.labels.common import LabelOptions
from lungdet.labels.datalist import cases_from_entries
from lungdet.pipeline.pipeline import preprocess
from lungdet.pipeline.transforms import PrepareScand, Transform, steps_of
from lungdet.preprocess.cache import ScanCache
from lungdet.records import Case, Event, Result, Scan, ScanProfile
from lungdet.settings import restore_hashes

Item = tuple[Case, dict[str, Any] | Result]


def identity_collate(item: Any) -> Any:
    """Leaves an item as it is: there are no batches of whole scans."""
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


class Request(NamedTuple):
    """A scan to read, and how."""

    case: Case
    profile: ScanProfile | None = None  # what it is checked against, if not a human chest
    keep_scan: bool = False  # whether its item also has the `scan` as it was acquired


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
        self.transform = transform
        self.cache = cache if cached else None

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int | Request) -> Item:
        return self.load(index if isinstance(index, Request) else Request(self.cases[index]))

    def load(self, request: Request) -> Item:
        """The case with its preprocessed data, or with its failed result."""
        case = request.case
        try:
            scan = self._read(request)
        except Exception as error:
            return case, failure(case, "unreadable_scan", error)
        try:
            data = self.prepare(case, scan)
        except Exception as error:
            return case, failure(case, "preprocessing_failed", error)
        if request.keep_scan:
            data["scan"] = scan
        return case, data

    def prepare(self, case: Case, scan: Scan) -> dict[str, Any]:
        """Run the preprocessing."""
        return preprocess(self.transform, case.source, scan)

    def _read(self, request: Request) -> Scan:
        case = request.case
        if self.cache and not request.keep_scan:
            scan = self.cache.load(case.source).scan
        else:
            scan = read_scan(case.source, request.profile)
        if not len(case.nodules):
            return scan
        misfits = [replace(event, status="ok") for event in box_problems(case, scan.hu.shape, scan.affine)]
        return replace(scan, events=(*scan.events, *misfits))


class ScanLoader(DataLoader):
    """Loads whole scans, one at a time.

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

    @property
    def is_thread_safe(self) -> bool:
        """Whether several threads may call the dataset's `load`, in place of this one's. Only our own parts are."""
        dataset = self.dataset
        if type(self) is not ScanLoader or type(dataset) is not ScanDataset or self.num_workers or dataset.cache:
            return False
        return all(type(step) is PrepareScand for step in steps_of(dataset.transform))

    def load(self, requests: Sequence[Request]) -> Iterator[Item]:
        """The items of some of the dataset's cases."""
        loader = DataLoader(
            self.dataset,
            batch_size=None,
            sampler=requests,
            collate_fn=identity_collate,
            num_workers=self.num_workers,
            worker_init_fn=self.worker_init_fn,
        )
        return iter(loader)


def failure(case: Case, kind: str, error: Exception) -> Result:
    """The result of a scan that raised `error`."""
    message = describe(error)
    if str(case.source.path) not in message:
        message = f"{case.source.path}: {message}"
    return Result(case.source, events=(Event(kind, message, "failed"),))
