"""A cross-validation's ckpt_dir as an ensemble: its folds, and the file that lists them with their threshold."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from lungdet.detector.weights import file_sha256
from lungdet.errors import LungdetError
from lungdet.files import keep_copy, write_json
from lungdet.settings import WEIGHTS_FILE

FORMAT_VERSION = 1
ENSEMBLE_FILE = "ensemble.json"
_FOLD = re.compile(r"fold-([1-9][0-9]{0,3})")
_RESUME = "Repeat the cross-validation's command with --resume True"


@dataclass(frozen=True)
class FoldRecord:
    """The content of ensemble.json."""

    fold_weights_sha256: list[str | None]  # None for a fold that has not finished
    threshold: float | None = None  # from out-of-fold results


@dataclass(frozen=True)
class Folds:
    """The weights files of a folder, and the threshold if it still belongs to them. The warnings name no path."""

    files: list[Path]
    threshold: float | None
    warnings: list[str]


def fold_folder(ckpt_dir: Path, number: int) -> Path:
    """Folds count from 1."""
    return ckpt_dir / f"fold-{number}"


def fold_numbers(ckpt_dir: Path) -> list[int]:
    """The folds that have a folder there."""
    matches = (_FOLD.fullmatch(path.name) for path in ckpt_dir.glob("fold-*") if path.is_dir())
    return sorted(int(match[1]) for match in matches if match)


def has_folds(folder: Path) -> bool:
    """Whether it is the ckpt_dir of a cross-validation, finished or not."""
    return bool(fold_numbers(folder)) or (folder / ENSEMBLE_FILE).exists()


def member_name(path: Path) -> str:
    """The file's name, with its fold. Any other folder may be named after a patient."""
    return f"{path.parent.name}/{path.name}" if _FOLD.fullmatch(path.parent.name) else path.name


def write_record(ckpt_dir: Path, record: FoldRecord) -> None:
    """A file that holds a threshold, or is not ours, is kept as a copy."""
    path = ckpt_dir / ENSEMBLE_FILE
    try:
        earlier = read_record(ckpt_dir)
        keeps = earlier is not None and earlier != record and earlier.threshold is not None
    except LungdetError:
        keeps = True
    if keeps:
        keep_copy(path)
    write_json(path, {"format_version": FORMAT_VERSION, **asdict(record)})


def read_record(ckpt_dir: Path) -> FoldRecord | None:
    """None if there is no such file."""
    path = ckpt_dir / ENSEMBLE_FILE
    remedy = f"{_RESUME}, or name the folds' files with --weights a.pt,b.pt."
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise LungdetError(f"{path} has format {content['format_version']}, newer than this lungdet. Upgrade it.")
        digests, threshold = content["fold_weights_sha256"], content["threshold"]
        if not isinstance(digests, list) or len(digests) < 2 or not all(isinstance(d, str | None) for d in digests):
            raise ValueError("fold_weights_sha256 must list two or more folds")
        if threshold is not None and not (type(threshold) in (int, float) and 0 <= threshold <= 1):
            raise ValueError("threshold must be null or a number from 0 to 1")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise LungdetError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    except KeyError as error:
        raise LungdetError(f"{path} is damaged: it has no {error}. {remedy}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise LungdetError(f"{path} is damaged ({error}). {remedy}") from error
    return FoldRecord(digests, threshold)


def read_folds(ckpt_dir: Path) -> Folds:
    """Raises unless every fold has finished and has its weights."""
    record, numbers = read_record(ckpt_dir), fold_numbers(ckpt_dir)
    count = len(record.fold_weights_sha256) if record else max([2, *numbers])
    files = {number: fold_folder(ckpt_dir, number) / WEIGHTS_FILE for number in range(1, count + 1)}
    # A model.pt of a fold that has not finished is from an early epoch, or from an earlier run.
    unfinished = [n for n in files if record and record.fold_weights_sha256[n - 1] is None]
    missing = [n for n, path in files.items() if n not in unfinished and not path.is_file()]
    if len(unfinished) == count:
        raise LungdetError(f"The cross-validation in {ckpt_dir} is still running, or was interrupted. {_RESUME}.")
    if len(missing) == count:
        raise LungdetError(f"No fold in {ckpt_dir} has a {WEIGHTS_FILE}. Give the cross-validation's ckpt_dir.")
    if unfinished or missing:
        faults = []
        if unfinished:
            faults.append(f"{_named(unfinished)} did not finish")
        if missing:
            faults.append(f"there is no {WEIGHTS_FILE} in {_named(missing)}")
        others = ",".join(str(path) for n, path in files.items() if n not in (*unfinished, *missing))
        rest = f", or use the other folds alone with --weights {shlex.quote(others)}" if others else ""
        fault = ", and ".join(faults)
        raise LungdetError(f"The cross-validation in {ckpt_dir} is incomplete: {fault}. {_RESUME}{rest}.")

    paths = list(files.values())
    if record is None:
        warning = (
            f"The folder has no {ENSEMBLE_FILE}, so it is not known whether its {count} folds are all of one finished "
            f"cross-validation, and there is no threshold from out-of-fold results. {_RESUME} to write that file."
        )
        return Folds(paths, None, [warning])
    warnings = []
    if stale := [number for number in numbers if number > count]:
        warnings.append(f"Left out: {_named(stale)}. The folder's last finished cross-validation had {count} folds.")
    if replaced := [n for n, path in files.items() if _sha256(path) != record.fold_weights_sha256[n - 1]]:
        warnings.append(
            f"The weights in {_named(replaced)} have been replaced since the cross-validation, so its threshold is "
            "not used. If a later cross-validation was interrupted, finish it with --resume True."
        )
    return Folds(paths, None if replaced else record.threshold, warnings)


def recorded_threshold(files: Sequence[Path]) -> float | None:
    """The out-of-fold threshold of files that are named one by one, if they are exactly a cross-validation's folds."""
    try:
        record = read_record(files[0].absolute().parent.parent)
    except LungdetError:  # naming the files is the remedy for a damaged record
        return None
    if record is None or sorted(map(_sha256, files)) != sorted(map(str, record.fold_weights_sha256)):
        return None
    return record.threshold


def _sha256(path: Path) -> str:
    try:
        return file_sha256(path)
    except OSError:  # reading its weights reports that
        return ""


def _named(numbers: Sequence[int]) -> str:
    return ", ".join(f"fold-{number}" for number in numbers)
