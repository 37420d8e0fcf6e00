"""The output folder: its log, and what earlier runs left in it."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lungdet.errors import LungdetError, WriteError
from lungdet.files import unused_name

log = logging.getLogger(__name__)

_LOG = "lungdet.log"
SCORES = ("metrics.json", "outcomes.csv", "froc.pdf", "report.html")
RESULTS = (*SCORES, "detections.json", "detections.csv", "scans.csv", "run.json", "health.jsonl", "slicer", "sr")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make sure, before any work, that `folder` can be written and that no other run is writing it."""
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


@contextmanager
def logged(folder: Path) -> Iterator[None]:
    """Copy the log to `folder`/lungdet.log."""
    handler = logging.FileHandler(folder / _LOG, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("lungdet").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("lungdet").removeHandler(handler)
        handler.close()


def mark_pseudonymous(folder: Path, pseudonymous: bool) -> None:
    """A folder is safe to share only if every run that wrote into it used pseudonyms."""
    mark = folder / ".pseudonymous"
    if not pseudonymous:
        mark.unlink(missing_ok=True)
    elif (folder / _LOG).exists() and not mark.exists():
        raise LungdetError(f"{folder} holds real names from an earlier run. With pseudonyms, use a new --output_dir.")
    else:
        mark.touch()


def archive(folder: Path, names: Iterable[str]) -> None:
    """Move earlier results to a folder of their own, where they are neither lost nor taken for this run's."""
    if earlier := [folder / name for name in dict.fromkeys(names) if (folder / name).exists()]:
        archive = unused_name(folder / "earlier")
        for path in earlier:
            (archive / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(archive / path.relative_to(folder))
        log.info("Earlier results are now in %s.", archive)
