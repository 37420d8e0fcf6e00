"""The files that the key `weights` stands for."""

import logging
import os
from pathlib import Path

from lungdet.detector.weights import Weights, download_zoo_weights, file_sha256, read_weights
from lungdet.errors import LungdetError
from lungdet.pipeline.ensemble_folder import Folds, has_folds, read_folds, recorded_threshold
from lungdet.settings import BUNDLE, CHECKPOINT_FILE, WEIGHTS_FILE, Settings

log = logging.getLogger(__name__)

# Known by content, because training in a clone puts other weights in their place.
SHIPPED_SHA256 = "309a104572e9be5fc8a31f59e53d0590d506691e010f35e4376c75a7ef5ed8d8"


def weights_files(settings: Settings) -> tuple[list[Path], float | None]:
    """One file or an ensemble's, and the threshold from out-of-fold results if those files have one."""
    if settings.weights:
        found = [_files(name) for name in split_names(settings.weights)]
    else:
        found = [_default(settings)]
    for warning in (warning for folds in found for warning in folds.warnings):
        log.warning("%s", warning)
    files = [path for folds in found for path in folds.files]
    return files, found[0].threshold if len(found) == 1 else recorded_threshold(files)


def second_stage_weights(settings: Settings) -> Weights:
    """The weights whose stage the key `second_stage` names."""
    name = settings.second_stage
    weights = read_weights(shipped_file() if name == "shipped" else Path(name).expanduser())
    if not weights.second_stage:
        raise LungdetError(f"second_stage is {weights.path}, which has none. Give weights that have a second stage.")
    return weights


def is_ensemble(weights: str) -> bool:
    """Without reading or downloading any weights."""
    first, *others = split_names(weights)
    return bool(others) or (first not in ("shipped", "zoo") and _is_folder(_path(first)) and has_folds(_path(first)))


def split_names(text: str) -> list[str]:
    """A comma separates names, unless the name of a file or a folder holds it. A list may be written as in JSON."""
    if _exists(text):
        return [text]
    is_list = text[0] + text[-1] in ("[]", "()")
    pieces, names = (text[1:-1] if is_list else text).split(","), []
    while pieces:
        joined = {stop: ",".join(pieces[:stop]) for stop in range(len(pieces), 0, -1)}
        tidied = {stop: name if _exists(name) else name.strip().strip("'\"") for stop, name in joined.items()}
        stop = next((stop for stop, name in tidied.items() if _exists(name)), 1)
        names.append(tidied[stop])
        del pieces[:stop]
    if "" in names:
        raise LungdetError(f"weights is {text!r}, which holds an empty name. Write a.pt,b.pt.")
    return names


def shipped_file() -> Path:
    """In a clone, training may have given the shipped weights a numbered name."""
    folder = BUNDLE / "models"
    for path in sorted(folder.glob("*.pt")):
        if path.name.startswith(Path(WEIGHTS_FILE).stem) and file_sha256(path) == SHIPPED_SHA256:
            return path
    raise LungdetError(f"The shipped weights are not in {folder}. Restore them there, or give --weights FILE.")


def _exists(name: str) -> bool:
    return bool(name) and os.path.lexists(_path(name))


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for ~a.pt)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path's own raises without permission, which reading reports better)


def _files(name: str) -> Folds:
    if name in ("shipped", "zoo"):
        return Folds([shipped_file() if name == "shipped" else download_zoo_weights()], None, [])
    path = _path(name)
    if not _is_folder(path):
        return Folds([path], None, [])
    if has_folds(path):
        return read_folds(path)
    if not (path / WEIGHTS_FILE).exists():
        raise LungdetError(
            f"{path} holds neither {WEIGHTS_FILE} nor a cross-validation's fold-1/{WEIGHTS_FILE}. Give the ckpt_dir of "
            "a training run, or name the files: --weights a.pt,b.pt."
        )
    return Folds([path / WEIGHTS_FILE], None, [])


def _default(settings: Settings) -> Folds:
    folder, own = settings.models, settings.models / WEIGHTS_FILE
    if has_folds(folder) and not own.exists():
        return read_folds(folder)
    if has_folds(folder):
        warning = "ckpt_dir's model.pt is used, not the folds beside it. For those, give the folder as --weights."
        return Folds([own], None, [warning])
    # A user who names a folder, or has begun to train in it, means their own weights.
    means_own = settings.ckpt_dir or own.exists() or (folder / CHECKPOINT_FILE).exists()
    return Folds([own if means_own else shipped_file()], None, [])
