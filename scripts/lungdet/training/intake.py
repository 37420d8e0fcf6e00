"""Which scans training uses: prepared, checked, and divided by patient."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lungdet import distributed
from lungdet.cohort.splits import record_in_folder
from lungdet.detector.checkpoint_file import KNOWS_CROPS, read_checkpoint
from lungdet.detector.network import DetectionNetwork
from lungdet.detector.weights import stored_recipe
from lungdet.errors import LungdetError, WriteError
from lungdet.files import keep_copy, write_bytes
from lungdet.labels.checks import box_problems, empty_box_problems, overlap_problems, require_labels_fit
from lungdet.labels.datalist import save_data_list
from lungdet.labels.split import Part, Record, hold_out, known_parts, record_of, training_and_test
from lungdet.labels.study import Study
from lungdet.measurement.points import with_measured_points, without_points
from lungdet.output.health import HealthLog
from lungdet.phrases import counted
from lungdet.preprocess.cache import HIGHEST_HU, ScanCache
from lungdet.preprocess.cache_folder import cache_folder
from lungdet.preprocess.crops import is_crop
from lungdet.records import Case, Event, patient_groups
from lungdet.settings import CHECKPOINT_FILE, SPLIT_FILE, Settings
from lungdet.training.crops import Sizes

log = logging.getLogger(__name__)

_FEW_CROPS = 20  # more are summed up in the health log


def scan_cache(network: DetectionNetwork, folder: str | Path | None = None) -> ScanCache:
    """The store of scans that have been resampled for training.

    Args:
        network: Its recipe gives the spacing, and what the scans are checked against.
        folder: By default ~/.cache/lungdet.
    """
    recipe = network.recipe
    return ScanCache(
        cache_folder(folder),
        recipe.spacing_mm,
        profile=recipe.profile,
        finds_lungs=recipe.domain == "lung_nodules",
        highest_hu=max(HIGHEST_HU, math.ceil(recipe.window_hu[1])),
    )


def usable_cases(cases: Sequence[Case], cache: ScanCache, classes: Sequence[str], health: HealthLog) -> list[Case]:
    """Prepare every scan, and leave out the bad ones. Raise if most are bad, or if the labels as a whole do not fit."""
    for case in cases:
        if case.nodules.labels.max(initial=0) >= len(classes):
            raise LungdetError(
                f"{case.source.scan_id} has label {case.nodules.labels.max()}, but the only classes are "
                f"{', '.join(classes)}. Labels count from 0; name them all with --classes a,b."
            )
    cases = with_measured_points(cases)
    log.info("Preparing %d scans in %s.", len(cases), cache.folder)
    if distributed.world_size() > 1:
        for case in distributed.shard(cases):  # each then finds the others' shares in the cache
            with suppress(LungdetError):
                cache.load(case.source)
        distributed.all_gather([])

    found: list[tuple[str, Event, int]] = []
    crops = set()
    for case in cases:
        try:
            prepared = cache.load(case.source)
            if is_crop(prepared.scan):
                crops.add(case.source.scan_id)
            misfits = box_problems(case, prepared.original_shape, prepared.original_affine)
            events = [*prepared.scan.events, *(misfits or empty_box_problems(case, prepared.scan))]
        except WriteError:
            raise
        except LungdetError as error:
            events = [Event("unreadable_scan", str(error), "failed")]
        found += [(case.source.scan_id, event, distributed.rank()) for event in events]
    # An event that several ranks found is logged once, with the lowest rank.
    agreed = {(scan_id, e.message): (scan_id, e, rank) for scan_id, e, rank in reversed(distributed.all_gather(found))}
    found = list(reversed(agreed.values()))

    if len(crops) > _FEW_CROPS:
        found = [(name, event, rank) for name, event, rank in found if event.kind != "crop" or name not in crops]
        message = f"{len(crops)} of the {len(cases)} scans are crops, not whole chests. See docs/training.md."
        health.add(Event("crop", message, details={"crops": len(crops)}))
    with health.grouping_warnings():
        for scan_id, event, rank in found:
            health.add(event, scan_id=scan_id, rank=rank)
    require_labels_fit(sum(len(case.nodules) > 0 for case in cases), [event for _, event, _ in found])
    bad = {scan_id: event for scan_id, event, _ in found if event.is_error}
    if len(bad) > len(cases) / 2:
        hint = "" if cache.profile else " If they are not human chests, give --domain other."
        raise LungdetError(
            f"{len(bad)} of {len(cases)} training scans are unusable; `lungdet check` lists them. "
            f"The first: {next(iter(bad.values())).message}{hint}"
        )
    for scan_id, event in bad.items():
        health.add(Event("scan_set_aside", f"{scan_id} is set aside ({event.kind}).", "failed"), scan_id=scan_id)
    return [without_points(case) for case in cases if case.source.scan_id not in bad]


class TrainingCases(list[Case]):
    """Cases that have passed `usable_cases`, and the held-out patients, whose nodules must not be pasted."""

    def __init__(self, cases: Sequence[Case], others: Sequence[Case]) -> None:
        super().__init__(cases)
        self.held_out: set[str] = set().union(*(case.source.identities for case in others))


class Split:
    """Divides a study by patient: `training` is trained on, `validation` chooses the weights, `test` is held out.

    Patients whom the network's weights were split with keep their parts. The split is recorded in its recipe.

    Args:
        settings: The keys. It reads `val_share`, `test_share`, `folds`, `seed` and the folders.
        network: Its recipe gives the classes and the spacing.
        study: The labelled scans.
        fold_index: In cross-validation, the fold that is the test set.
        same_detector: The detector stays as it is, so even a share of 0 releases none of its held-out patients.
    """

    def __init__(
        self,
        settings: Settings,
        network: DetectionNetwork,
        study: Study,
        fold_index: int | None = None,
        same_detector: bool = False,
    ) -> None:
        health = HealthLog(settings.outputs)
        checkpoint = settings.models / CHECKPOINT_FILE
        resumed = read_checkpoint(checkpoint) if settings.resume and checkpoint.exists() else {}
        for event in study.problems:
            health.add(event)
        _require_labels(study)
        study = replace(study, training=with_measured_points(study.training))
        known = _inherited(study, _earlier_split(study, network, resumed), settings, same_detector)
        new = replace(study, training=[case for case in study.training if case not in known])
        new_pool, self.test = training_and_test(new, settings, fold_index)
        self.test = self.test + [case for case, part in known.items() if part == Part.TEST]
        in_pool = {*new_pool, *(case for case, part in known.items() if part != Part.TEST)}
        pool = [case for case in study.training if case in in_pool]
        pool = _without_test_patients(pool, [*self.test, *study.testing], resumed, health)
        if unknown := sum(case.source.patient is None for case in pool):
            log.warning("%d scans name no patient, so each counts as one. A data list can give 'patient'.", unknown)

        cache = scan_cache(network, settings.cache_dir)
        usable = usable_cases(pool, cache, network.recipe.classes, health)
        crops = {usable[index] for index in Sizes.of(usable, cache).crops}
        if resumed and not resumed.get(KNOWS_CROPS):
            crops = set()
        parts = {case.source.scan_id: part for case, part in known.items()}
        undecided = [case for case in usable if case.source.scan_id not in parts]
        for case in _validation_cases(undecided, crops, settings.val_share, settings.seed):
            parts[case.source.scan_id] = Part.VALIDATION
        self.validation = [case for case in usable if parts.get(case.source.scan_id) == Part.VALIDATION]
        training = [case for case in usable if parts.get(case.source.scan_id) != Part.VALIDATION]
        self.training = TrainingCases(training, [*self.validation, *self.test, *study.validation, *study.testing])
        for name, cases in (("Training", self.training), ("Validation", self.validation), ("Test", self.test)):
            log.info("%s: %s", name, _describe(cases, crops, name_crops=cases is not self.training))
        if settings.val_share and len(usable) > 1 and not self.validation and not known:
            health.add(_one_patient(len(usable)))

        every = {case: parts.get(case.source.scan_id, Part.TRAINING) for case in pool}
        record = record_of(every | dict.fromkeys(self.test, Part.TEST))
        network.recipe = replace(network.recipe, split=record)
        path = settings.models / SPLIT_FILE
        # A resumed run has the same split as before, or is about to be refused.
        if not study.listed and not (resumed and path.exists()) and distributed.is_main_process():
            _save_split(path, [*map(without_points, pool)], self.test)


def _require_labels(study: Study) -> None:
    evaluated = {case.source.scan_id for case in study.validation}
    lost = [e for e in study.problems if e.kind == "no_labels" and e.details["scan_id"] not in evaluated]
    if len(lost) > len(study.training):
        raise LungdetError(f"Most training scans ({len(lost)}) have no usable labels. The first: {lost[0].message}")


def _earlier_split(study: Study, network: DetectionNetwork, resumed: dict[str, Any]) -> Record:
    """That of the starting weights. Before format 3, only the files beside them hold it."""
    if network.recipe.split or not (network.folder and (network.folder / SPLIT_FILE).exists()):
        return network.recipe.split
    if not resumed:
        return record_in_folder(network.folder, study.training)
    recipe = stored_recipe(Path(CHECKPOINT_FILE), resumed["model"])
    return recipe.split if recipe else ()


def _inherited(study: Study, earlier: Record, settings: Settings, same_detector: bool) -> dict[Case, Part]:
    """Another split would validate the weights on what they have learnt, and train on what they were tested on."""
    known = {} if settings.folds else known_parts(study.training, earlier)
    released = set()  # the parts whose patients may now be trained on
    if not (same_detector or settings.val_share):
        released.add(Part.VALIDATION)
    if study.listed or not (same_detector or settings.test_share):
        released.add(Part.TEST)
    if known:
        log.info(
            "%d scans keep their parts in the weights' own split. The seed and the shares divide the rest.", len(known)
        )
    return known | {case: Part.TRAINING for case, part in known.items() if part in released}


def _without_test_patients(
    pool: list[Case], test: Sequence[Case], resumed: dict[str, Any], health: HealthLog
) -> list[Case]:
    """Unless nothing else is left to train on, or a resumed run began with them."""
    held_out = set().union(*(case.source.identities for case in test))
    begun = set(resumed["identity"]["training scans"]) if resumed else set()
    overlapping = [case for case in pool if not held_out.isdisjoint(case.source.identities)]
    if len(overlapping) == len(pool) or any(case.source.scan_id in begun for case in overlapping):
        overlapping = []
    for scan_id in (case.source.scan_id for case in overlapping):
        message = f"{scan_id} is not trained on, as its patient is in the test set. Keep each patient on one side."
        health.add(Event("patient_overlap", message), scan_id=scan_id)
    pool = [case for case in pool if case not in overlapping]
    for event in overlap_problems(pool, test):
        health.add(event)
    return pool


def _one_patient(scans: int) -> Event:
    message = (
        f"All {scans} training scans are of one patient, so none is held out to validate or test on. If an anonymiser "
        "has given everybody one PatientID, name each scan's patient in a column or a data list's key `patient`."
    )
    return Event("one_patient", message)


def _save_split(path: Path, training: Sequence[Case], test: Sequence[Case]) -> None:
    """An earlier split is kept under a numbered name, unless it is the same."""
    with TemporaryDirectory() as folder:
        draft = Path(folder, path.name)
        save_data_list(draft, training, test)
        content = draft.read_bytes()
    if not path.exists() or path.read_bytes() != content:
        keep_copy(path)
        write_bytes(path, content)
    log.info("The split is saved as the data list %s.", path)


def _validation_cases(cases: list[Case], crops: set[Case], share: float, seed: int) -> list[Case]:
    """Patients with a whole scan are divided apart from the others, as validation needs one for its false positives."""
    groups = patient_groups([case.source for case in cases])
    with_whole_scan = {group for case, group in zip(cases, groups, strict=True) if case not in crops}
    held_out: list[Case] = []
    for kind in (True, False):
        part = [case for case, group in zip(cases, groups, strict=True) if (group in with_whole_scan) == kind]
        held_out += hold_out(part, share, seed)[1]
    return held_out or hold_out(cases, share, seed)[1]  # with one patient of each kind, none was held out


def _describe(cases: Sequence[Case], crops: set[Case], *, name_crops: bool) -> str:
    count = sum(case in crops for case in cases)
    nodules = sum(len(case.nodules) for case in cases)
    names = [case.source.scan_id for case in cases if name_crops or count <= _FEW_CROPS or case not in crops]
    if len(names) < len(cases):
        names.append("all crops that are not named below")
    whole = len(cases) - count
    scans = f"{counted(whole, 'whole scan')}, {counted(count, 'crop')}" if count else counted(whole, "scan")
    return f"{scans}, {counted(nodules, 'nodule')}. {', '.join(names)}"
