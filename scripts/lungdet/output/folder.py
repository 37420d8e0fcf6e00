"""The output folder: its lock, its log, and the results of earlier runs."""

import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lungdet.errors import LungdetError, WriteError
from lungdet.files import unused_name, write_text
from lungdet.labels.text import read_json
from lungdet.output.ownership import written_by_lungdet

log = logging.getLogger(__name__)

_LOG = "lungdet.log"
SCORES = ("metrics.json", "outcomes.csv", "froc.pdf", "report.html")
AGREEMENT = ("outlines.csv", "bland_altman.pdf")  # where the labels have outlines
FINDINGS = "findings.csv"
GROWTH, VISITS, PASSED_OVER = "growth.csv", "visits.csv", "passed_over.csv"
TABLES = (FINDINGS, GROWTH, VISITS, PASSED_OVER)
FOLLOW_UP = "follow_up"  # the journal's subfolder for pairs of scans and their pictures
PSEUDONYMOUS = ".pseudonymous"  # holds the id of the key
DETECTIONS = ("detections.csv", "scans.csv", "run.json", "health.jsonl", "report.html")  # and the output_filename
EXPORTS = ("slicer", "sr", "masks", "seg")
RESULTS = tuple(dict.fromkeys((*SCORES, *AGREEMENT, "detections.json", *DETECTIONS, *TABLES, *EXPORTS)))

Inputs = Mapping[str, Path | None]  # the paths that a run was given, by key
_LABEL_KEYS = ("annotations", "excluded")
_OUTPUT_KEYS = ("bundle_root", "output_dir", "ckpt_dir", "cache_dir")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock `folder`. Raises if it cannot be written, or if another run holds the lock."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise LungdetError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from error
    except NotImplementedError:  # some cluster file systems have no locks
        pass
    except OSError as error:
        raise WriteError(f"{folder} cannot be written ({error.strerror}). Choose another folder.") from error
    try:
        yield
    finally:
        lock.release()


class _LogFile(logging.FileHandler):
    """Says once that the log cannot be written, and lets the run go on."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            return super().handleError(record)
        self.setLevel(logging.CRITICAL + 1)
        log.warning("%s cannot be written (%s), so it ends here. Free some space.", self.baseFilename, error.strerror)


@contextmanager
def logged(folder: Path) -> Iterator[None]:
    """Copy the log to `folder`/lungdet.log."""
    try:
        handler = _LogFile(folder / _LOG, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise WriteError(f"{folder / _LOG} cannot be written ({error.strerror}). Choose another folder.") from error
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("lungdet").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("lungdet").removeHandler(handler)
        with suppress(OSError):  # the handler has reported it
            handler.close()


def mark_pseudonymous(folder: Path, key_id: str | None) -> None:
    """Keep a folder to runs with one pseudonym key, or to runs without. Otherwise it would not be safe to share."""
    marker = folder / PSEUDONYMOUS
    if not marker.exists():
        if key_id and (folder / _LOG).exists():
            raise LungdetError(
                f"{folder} holds real names from an earlier run. With pseudonyms, use a new --output_dir."
            )
    elif not key_id:
        raise LungdetError(
            f"{folder} holds results under pseudonyms, and this run would add real names. "
            "Give its --pseudonyms again, or use a new --output_dir."
        )
    elif marker.read_text() not in ("", key_id):  # earlier versions left it empty
        raise LungdetError(
            f"The pseudonyms in {folder} are from another key, and stand for other scans. "
            "Give that key as --pseudonyms, or use a new --output_dir."
        )
    if key_id:
        write_text(marker, key_id)


def check_overwrites(folder: Path, writes: Iterable[str], inputs: Inputs | None = None) -> None:
    """Raise if a run would overwrite one of its inputs, or a file that lungdet did not write.

    `writes` are the files that the run will write, relative to `folder`.
    """
    writes = list(dict.fromkeys(writes))
    given = _GivenPaths(folder, inputs or {})
    for path in (folder / name for name in writes):
        if key := given.key_of(path):
            raise LungdetError(f"This run would overwrite its input {path} (--{key}). Choose another --output_dir.")
        if os.path.lexists(path) and not written_by_lungdet(folder, path):
            what = "may hold a review" if path.name == FINDINGS else "lungdet did not write or which was changed since"
            raise LungdetError(
                f"This run would overwrite {path}, which {what}. Move it, or choose another --output_dir."
            )
    for parent in {(folder / name).parent for name in writes}:
        if os.path.lexists(parent) and not parent.is_dir():
            raise LungdetError(f"This run needs {parent} as a folder. Move that file, or choose another --output_dir.")


def archive(
    folder: Path, names: Iterable[str], *, writes: Iterable[str] | None = None, inputs: Inputs | None = None
) -> None:
    """Move earlier results into a new subfolder, so that they are neither lost nor mistaken for this run's.

    Of the files and folders in `names`, only files that lungdet wrote are moved, and never one of the `inputs`.
    `check_overwrites` runs first, on `writes` or by default on the files in `names`.
    """
    names = list(dict.fromkeys(names))
    if writes is None:
        writes = [name for name in names if name not in EXPORTS]
    check_overwrites(folder, writes, inputs)
    given = _GivenPaths(folder, inputs or {})
    files = [file for name in names for file in _files(folder / name)]
    earlier = [file for file in files if not given.key_of(file) and written_by_lungdet(folder, file)]
    if not earlier:
        return
    destination = unused_name(folder / "earlier")
    try:
        for file in earlier:
            target = destination / file.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, target)
    except OSError as error:
        raise WriteError(
            f"Earlier results could not be moved to {destination} ({error.strerror}). Choose another --output_dir."
        ) from error
    for subfolder in {file.parent for file in earlier} - {folder}:
        with suppress(OSError):  # it still holds the user's files
            subfolder.rmdir()
    log.info("Earlier results were moved to %s.", destination)


def _files(path: Path) -> list[Path]:
    try:
        return sorted(path.iterdir()) if path.name in EXPORTS else [path]
    except OSError:  # absent, or not a folder that lungdet can have written
        return []


class _GivenPaths:
    """Tells which files in the output folder are inputs of the run."""

    def __init__(self, folder: Path, inputs: Inputs) -> None:
        self._folder = _real(folder)
        self._inputs = inputs
        self._keys = {_real(path): key for key, path in inputs.items() if path and key not in _OUTPUT_KEYS}

    def key_of(self, file: Path) -> str | None:
        """The key that names `file` or a folder that it is read from."""
        real = _real(file)
        if real in self._keys:
            return self._keys[real]
        if file.parent.name not in EXPORTS or _real(file.parent) == self._folder:  # not an export
            return None
        if real.parent in self._keys:
            return self._keys[real.parent]
        # A folder of labels is searched with its subfolders, and exports can serve as labels.
        for key in _LABEL_KEYS:
            if (labels := self._inputs.get(key)) and real.is_relative_to(_real(labels)):
                return key
        return "data_list_file_path" if {real, real.parent} & self._listed else None

    @cached_property
    def _listed(self) -> set[Path]:
        """Every string of the data list, read as a path."""
        data_list = self._inputs.get("data_list_file_path")
        if not data_list or not data_list.is_file():
            return set()
        base = self._inputs.get("dataset_dir") or data_list.parent
        return {_real(base / text.replace("\\", "/")) for text in _strings(read_json(data_list)) if "\0" not in text}


def _strings(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict):
        yield from _strings(list(content.values()))
    elif isinstance(content, list):
        for item in content:
            yield from _strings(item)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a loop of links
