"""Scans resampled once for training, and then read through memory maps."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
from torch.utils.data import get_worker_info

from lungdet.anatomy.lungs import lungs_of
from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.geometry import voxel_extent
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Event, Lungs, Scan, ScanInfo, ScanProfile, Source
from lungdet.scans.acquisitions import Acquisition
from lungdet.scans.grid import Grid
from lungdet.scans.reading import hiding_names, stored_files
from lungdet.scans.storage import access_error, archive_of, checksum, is_file

logger = logging.getLogger(__name__)

_VERSION = 3  # part of every entry's name: raise it when code outside `code_digest` changes the entries
HIGHEST_HU = 3071  # of 12-bit CT
_MAX_POINTS = 20_000
_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems

_verified: set[tuple[Path, int, int, int]] = set()


@dataclass(frozen=True, eq=False)
class Prepared:
    """A scan on the network's grid, with the lungs' voxels and the original's geometry."""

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
    files: list[tuple[object, ...]] = []
    for path in stored_files(source):
        if archive_of(path) not in (None, path):  # its archive is listed too
            files.append((os.path.realpath(path),))
            continue
        with hiding_names(source):
            try:
                status = path.stat()
            except (OSError, ValueError) as error:
                raise access_error(path, error) from error
        files.append((os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if isinstance(source.real, Acquisition):  # which may share its files with another
        files.append((source.real.number, source.real.count))
    return _digest(files, settings)


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


@cache
def code_digest() -> str:
    """A hash of the code that reads, checks and resamples scans. What older code stored is not reused."""
    package = Path(__file__).parents[1]
    files = sorted(file for folder in ("scans", "anatomy", "preprocess") for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


@dataclass(frozen=True)
class ScanCache:
    """Entries appear by renaming and are equal whoever writes them, so processes share the folder without locks.

    An entry is named after its scan's place, and is replaced when the scan changes. Only its owner may read it.
    """

    folder: Path
    spacing_mm: Sequence[float]
    profile: ScanProfile | None = None  # see `read_scan`
    finds_lungs: bool = True
    highest_hu: int = HIGHEST_HU

    def load(self, source: Source) -> Prepared:
        """The scan's entry, which is made first if it is missing, out of date or damaged."""
        options = (self.profile, self.finds_lungs, self.highest_hu)
        # The path is in the entry's messages too. It may be a pseudonym.
        place = str(source.path), os.path.realpath(stored_files(source)[0]), getattr(source.real, "number", 0)
        stem = self.folder / _digest(place, tuple(self.spacing_mm), *options, _VERSION, code_digest())
        state = fingerprint(source)
        try:
            return _open(stem, state, source.info, verify=True)
        except FileNotFoundError:
            pass
        except Exception as error:  # NumPy and zipfile raise many types for a damaged file
            cause = "cannot be opened" if isinstance(error, OSError) and error.errno else "is damaged"
            if is_file(stem.with_suffix(".npz")):
                logger.warning("The cache entry %s of %s %s. It is made again.", stem, source.scan_id, cause)
        scan = read_scan(source, self.profile)
        try:
            grid = covering_grid(scan, self.spacing_mm)
        except LungdetError as error:
            raise LungdetError(f"{source.path}: {error}") from error
        _store(stem, state, scan, grid, self)
        return _open(stem, state, source.info, verify=False)


def _store(stem: Path, state: str, scan: Scan, grid: Grid, cache: ScanCache) -> None:
    hu = resample(scan, grid)
    voxels = stem.with_suffix(".npy")
    with atomic(voxels, private=True) as stream:
        np.save(stream, hu.round(out=hu).clip(-1024, cache.highest_hu, out=hu).astype(np.int16))
    lungs = lungs_of(scan).points() if cache.finds_lungs else np.empty((0, 3))
    masks = vars(scan.lungs) if scan.lungs else {}
    points = np.random.default_rng(0).permutation(lungs)[:_MAX_POINTS]
    with atomic(stem.with_suffix(".npz"), private=True) as stream:  # a zip archive, with checksums of its own
        np.savez_compressed(
            stream,
            state=state,
            affine=grid.affine,
            lung_voxels=grid.to_indices(points).astype(np.float32),
            original_shape=scan.hu.shape,
            original_affine=scan.affine,
            events=json.dumps([asdict(event) for event in scan.events]),
            **{f"lungs_{name}": value for name, value in masks.items()},
            voxels_crc=checksum(voxels),
            voxels_mtime_ns=voxels.stat().st_mtime_ns,
        )


def _open(stem: Path, state: str, info: ScanInfo, *, verify: bool) -> Prepared:
    voxels = stem.with_suffix(".npy")
    with stem.with_suffix(".npz").open("rb") as stream, np.load(stream) as notes:
        if verify:
            if str(notes["state"]) != state:
                raise FileNotFoundError("the entry is of an earlier state of the scan")
            with suppress(OSError):  # a cache may be read-only
                os.utime(stem.with_suffix(".npz"))  # the entries that were used last stay when the cache is full
            _verify(voxels, int(notes["voxels_crc"]), int(notes["voxels_mtime_ns"]))
        events = tuple(Event(**fields) for fields in json.loads(str(notes["events"])))
        masks = {name.removeprefix("lungs_"): notes[name] for name in notes if name.startswith("lungs_")}
        scan = Scan(np.load(voxels, mmap_mode="r"), notes["affine"], events, Lungs(**masks) if masks else None, info)
        return Prepared(scan, notes["lung_voxels"], tuple(notes["original_shape"].tolist()), notes["original_affine"])


def _verify(voxels: Path, expected_crc: int, written_ns: int) -> None:
    """Compare the checksum once in a run, and again whenever the file has changed."""
    status = voxels.stat()
    state = (voxels, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    # Loader workers restart often, and the main process has loaded every entry before them.
    if state in _verified or (get_worker_info() is not None and status.st_mtime_ns == written_ns):
        return
    if checksum(voxels) != expected_crc:
        raise ValueError("wrong checksum")
    if time.time_ns() - status.st_ctime_ns > _CLOCK_TICK_NS:  # else a change could still leave the times as they are
        _verified.add(state)
