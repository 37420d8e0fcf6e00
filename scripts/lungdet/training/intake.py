"""Which scans training uses: prepared, checked, and divided by patient."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lungdet import distributed
from lungdet.errors import LungdetError, WriteError
from lungdet.files import keep_aside
from lungdet.labels.checks import box_problems, empty_box_problems, overlap_problems, require_labels_fit
from lungdet.labels.split import fold, hold_out
from lungdet.labels.study import Study, cases_from_entries, save_data_list
from lungdet.model.network import RetinaNet
from lungdet.model.recipe import Recipe
from lungdet.output.health import HealthLog
from lungdet.preprocess.cache import ScanCache
from lungdet.records import Case, Event
from lungdet.settings import CHECKPOINT_FILE, SPLIT_FILE, Settings

log = logging.getLogger(__name__)


def scan_cache(settings: Settings, recipe: Recipe) -> ScanCache:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lungdet"
    return ScanCache(settings.cache_dir or default, recipe.spacing_mm)


def as_cases(data: Sequence[Case | Mapping], settings: Settings) -> list[Case]:
    """Programs that host a bundle hand it the entries of a data list."""
    entries = [item for item in data if not isinstance(item, Case)]
    cases = [item for item in data if isinstance(item, Case)]
    return cases + (cases_from_entries(entries, settings.dataset_dir or Path()) if entries else [])


def usable(cases: Sequence[Case], settings: Settings, recipe: Recipe) -> list[Case]:
    """Prepare every scan, and set the bad ones aside. Raise if they are most, or if the labels as a whole misfit."""
    cache = scan_cache(settings, recipe)
    for case in cases:
        if case.nodules.labels.max(initial=0) >= len(recipe.classes):
            raise LungdetError(
                f"{case.source.scan_id} has label {case.nodules.labels.max()}, but the only classes are "
                f"{', '.join(recipe.classes)}. Labels count from 0; name them all with --classes a,b."
            )
    log.info("Preparing %d scans in %s.", len(cases), cache.folder)
    if distributed.world_size() > 1:
        for case in distributed.shard(cases):  # each then finds the others' shares in the cache
            with suppress(LungdetError):
                cache.load(case.source)
        distributed.all_gather([])

    found: list[tuple[str, Event, int]] = []
    for case in cases:
        try:
            prepared = cache.load(case.source)
            misfits = box_problems(case, prepared.original_shape, prepared.original_affine)
            events = [*prepared.scan.events, *(misfits or empty_box_problems(case, prepared.scan))]
        except WriteError:
            raise
        except LungdetError as error:
            events = [Event("unreadable_scan", str(error), "failed")]
        found += [(case.source.scan_id, event, distributed.rank()) for event in events]
    # Where ranks agree, the first one speaks.
    agreed = {(scan_id, e.message): (scan_id, e, rank) for scan_id, e, rank in reversed(distributed.all_gather(found))}
    found = list(reversed(agreed.values()))

    health = HealthLog(settings.outputs)
    for scan_id, event, rank in found:
        health.add(event, scan_id=scan_id, rank=rank)
    require_labels_fit(sum(len(case.nodules) > 0 for case in cases), [event for _, event, _ in found])
    bad = {scan_id: event for scan_id, event, _ in found if event.status in ("degenerate", "failed")}
    if len(bad) > len(cases) / 2:
        raise LungdetError(
            f"{len(bad)} of {len(cases)} training scans are unusable; `lungdet check` lists them. "
            f"The first: {next(iter(bad.values())).message}"
        )
    for scan_id, event in bad.items():
        health.add(Event("scan_set_aside", f"{scan_id} is set aside ({event.kind}).", "failed"), scan_id=scan_id)
    return [case for case in cases if case.source.scan_id not in bad]


class TrainingCases(list[Case]):
    """Cases that have passed `usable`, and the patients whom they were split from, who may give no pasted nodule."""

    def __init__(self, cases: Sequence[Case], others: Sequence[Case]) -> None:
        super().__init__(cases)
        self.held_out = {case.source.group for case in others}


class Split:
    """`training` is learnt from, `validation` chooses the weights, and `test` is left for evaluation."""

    def __init__(self, settings: Settings, network: RetinaNet, study: Study, fold_index: int | None = None) -> None:
        health = HealthLog(settings.outputs)
        pool, self.test = study.training, study.validation
        if fold_index is not None and settings.folds:
            pool, self.test = fold(pool, fold_index, settings.folds, settings.seed)
        elif not study.listed:
            pool, self.test = hold_out(pool, settings.test_share, settings.seed)
        for event in (*study.problems, *overlap_problems(pool, self.test)):
            health.add(event)
        evaluated = {case.source.scan_id for case in study.validation}
        lost = [e for e in study.problems if e.kind == "no_labels" and e.details["scan_id"] not in evaluated]
        if len(lost) > len(study.training):
            raise LungdetError(f"Most training scans ({len(lost)}) have no usable labels. The first: {lost[0].message}")
        if unknown := sum(case.source.patient is None for case in pool):
            log.warning("%d scans name no patient, so each counts as one. A data list can give 'patient'.", unknown)

        training, self.validation = hold_out(usable(pool, settings, network.recipe), settings.val_share, settings.seed)
        self.training = TrainingCases(training, [*self.validation, *self.test, *study.validation])
        for name, cases in (("Training", self.training), ("Validation", self.validation), ("Kept back", self.test)):
            nodules, ids = sum(len(case.nodules) for case in cases), ", ".join(case.source.scan_id for case in cases)
            log.info("%s: %d scans, %d nodules. %s", name, len(cases), nodules, ids)
        path = settings.models / SPLIT_FILE
        # A resume has the split that began it, or is about to be refused.
        resuming = settings.resume and path.exists() and (settings.models / CHECKPOINT_FILE).exists()
        if not study.listed and not resuming and distributed.is_main_process():
            keep_aside(path)
            save_data_list(path, pool, self.test)
            log.info("The split is saved as the data list %s.", path)
