"""Scans resampled once for training, and then read through memory maps."""

import hashlib
import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.geometry import voxel_extent
from lungdet.preprocess.lungs import lung_points
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Event, Scan, Source
from lungdet.scans.reading import read_scan, stored_files

_VERSION = 1  # part of every entry's name: raise it when entries would come out differently
_MAX_POINTS = 20_000


@dataclass(frozen=True, eq=False)
class Prepared:
    """A scan on the network's grid, and what was learnt from the original."""

    scan: Scan  # int16, memory-mapped
    lung_voxels: np.ndarray  # (N, 3), spread evenly through the lungs
    original_shape: tuple[int, ...]
    original_affine: np.ndarray

    @property
    def resolution_mm(self) -> np.ndarray:
        """The original voxel's extent along R, A and S."""
        return voxel_extent(self.original_affine)


def fingerprint(source: Source, *settings: object) -> str:
    """A name that changes when any of the scan's files does, or one of `settings`."""
    try:
        stats = [(str(path.resolve()), path.stat()) for path in stored_files(source)]
    except OSError as error:
        raise LungdetError(f"{source.path} cannot be read ({error.strerror}). Check the path.") from error
    files = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    return hashlib.sha256(repr((files, settings)).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ScanCache:
    """Entries appear by renaming and are equal whoever writes them, so processes share the folder without locks."""

    folder: Path
    spacing_mm: Sequence[float]

    def load(self, source: Source) -> Prepared:
        stem = self.folder / fingerprint(source, tuple(self.spacing_mm), _VERSION)
        try:
            return _open(stem)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # not there yet, or damaged
            self._store(stem, read_scan(source))
            return _open(stem)

    def _store(self, stem: Path, scan: Scan) -> None:
        grid = covering_grid(scan, self.spacing_mm)
        hu = resample(scan, grid)
        with atomic(stem.with_suffix(".npy")) as stream:
            np.save(stream, hu.round(out=hu).clip(-1024, 3071, out=hu).astype(np.int16))
        points = np.random.default_rng(0).permutation(lung_points(scan, least_share=0.2))[:_MAX_POINTS]
        with atomic(stem.with_suffix(".npz")) as stream:
            np.savez(
                stream,
                affine=grid.affine,
                lung_voxels=grid.to_indices(points).astype(np.float32),
                original_shape=scan.hu.shape,
                original_affine=scan.affine,
                events=json.dumps([asdict(event) for event in scan.events]),
            )


def _open(stem: Path) -> Prepared:
    with np.load(stem.with_suffix(".npz")) as notes:
        events = tuple(Event(**fields) for fields in json.loads(str(notes["events"])))
        scan = Scan(np.load(stem.with_suffix(".npy"), mmap_mode="r"), notes["affine"], events)
        return Prepared(scan, notes["lung_voxels"], tuple(notes["original_shape"].tolist()), notes["original_affine"])
