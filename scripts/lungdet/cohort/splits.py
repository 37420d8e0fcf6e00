"""The split that a detector was trained with, for the tasks that follow it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.split import Part, Record, known_parts, record_of
from lungdet.labels.text import read_json
from lungdet.records import Case
from lungdet.settings import CHECKPOINT_FILE, SPLIT_FILE

log = logging.getLogger(__name__)

_SAME_PLACE_MM = 1.0


def unseen_cases(cases: Sequence[Case], record: Record) -> list[Case]:
    """The test set of `record` and all scans that it does not know; or else, if that leaves none, all."""
    parts = known_parts(cases, record)
    unseen = [case for case in cases if parts.get(case, Part.TEST) == Part.TEST]
    if 0 < len(unseen) < len(cases):
        log.info(
            "Evaluating %d of %d scans: the test set, and any that training lacked.",
            len(unseen),
            len(cases),
        )
    return unseen or list(cases)


def record_in_folder(folder: Path, cases: Sequence[Case], *, with_checkpoint: bool = True) -> Record:
    """For weights that store no split: what the files of a run in `folder` say, if they are about these scans."""
    parts: dict[Case, Part] = {}
    if (path := folder / SPLIT_FILE).exists():
        pool, test = _read_split(path)
        if _are_labels_of(cases, pool | test):
            parts |= {case: Part.TRAINING for case in cases if case.source.scan_id in pool}
            parts |= {case: Part.TEST for case in cases if case.source.scan_id in test}
        else:
            log.info("%s was made from other data, and is not used.", path)
    if with_checkpoint and (path := folder / CHECKPOINT_FILE).exists():  # only it tells training from validation
        from lungdet.detector.checkpoint_file import read_checkpoint  # imports torch, which `check` does without

        identity = read_checkpoint(path)["identity"]
        trained = {name: boxes for name, (boxes, _) in zip(identity["training scans"], identity["labels"], strict=True)}
        if _are_labels_of(cases, trained):
            for case in [case for case in parts or cases if parts.get(case) != Part.TEST]:
                parts[case] = Part.TRAINING if case.source.scan_id in trained else Part.VALIDATION
    return record_of(parts) if parts else ()


def _read_split(path: Path) -> list[dict[str, list]]:
    """The boxes of its two sections, by scan id."""
    content = read_json(path)
    try:
        return [{one["scan_id"]: one.get("box", []) for one in content[name]} for name in ("training", "validation")]
    except (KeyError, TypeError, AttributeError) as error:
        raise LungdetError(f"{path} is not a split that lungdet wrote. Move it away.") from error


def _are_labels_of(cases: Sequence[Case], boxes: Mapping[str, list]) -> bool:
    """Two studies often use the same ids, but not with nodules at the same places. A few may have been corrected."""
    shared = [case for case in cases if case.source.scan_id in boxes]
    pairs = [(case.nodules, np.reshape(boxes[case.source.scan_id], (-1, 6))) for case in shared]
    agree = [
        (np.linalg.norm(nodules.centres[:, None] - stored[:, :3], axis=2) < _SAME_PLACE_MM).any()
        for nodules, stored in pairs
        if len(nodules) and len(stored)
    ]
    return sum(agree) > len(agree) / 2 if agree else bool(shared) and not any(len(n) or len(s) for n, s in pairs)
