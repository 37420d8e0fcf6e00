"""The scans and labels that the keys point to."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from lungdet.cohort.privacy import hidden_cases, hidden_study, scans_by_pseudonym, with_absolute_paths
from lungdet.cohort.splits import record_in_folder, unseen_cases
from lungdet.errors import LungdetError
from lungdet.labels.checks import box_problems, require_right_convention
from lungdet.labels.common import LabelOptions, Unlabelled
from lungdet.labels.names import ScanNames
from lungdet.labels.patients import with_true_patients
from lungdet.labels.search import label_files_among_scans
from lungdet.labels.split import Record
from lungdet.labels.study import Study, listed_scans, load_study
from lungdet.labels.visits import read_visits, with_visits
from lungdet.records import Case, Event
from lungdet.scans.discovery import find_scans
from lungdet.scans.reading import open_scan
from lungdet.settings import SPLIT_FILE, Settings

log = logging.getLogger(__name__)

_ZOO_LIST = Path("LUNA16_datasplit", "dataset_fold0.json")  # where the model zoo's bundle looks


def label_options(settings: Settings) -> LabelOptions:
    """The keys that say how label files are read."""
    return LabelOptions(settings.min_readers, settings.structures, settings.coordinates, settings.classes)


def study(settings: Settings, *, log_warnings: bool = True) -> Study:
    """The scans and labels, under their pseudonyms if the keys ask for those."""
    whole = hidden_study(study_with_names(settings), settings)
    if log_warnings:
        _log_warnings(whole.warnings)
    return whole


def study_with_names(settings: Settings) -> Study:
    """Under their real names, whatever the keys say."""
    settings = with_absolute_paths(settings)
    return load_study(
        dataset_dir=settings.dataset_dir,
        data_list=_data_list(settings),
        annotations=settings.annotations,
        excluded=settings.excluded,
        unlisted=settings.unlisted,
        options=label_options(settings),
        pseudonyms=partial(scans_by_pseudonym, settings),
        visits=settings.visits,
        identify=settings.identify,
    )


def _log_warnings(warnings: Sequence[Event]) -> None:
    for warning in warnings:
        log.warning("%s", warning.message)


def study_to_train_on(settings: Settings) -> Study:
    """Empty if no key names any data: hosts build a bundle's parts without, or bring their own."""
    given = _data_list(settings) or settings.dataset_dir or settings.annotations
    return study(settings) if given else Study([], [], listed=True)


def cases_to_detect(settings: Settings) -> list[Case]:
    """Those of `input`, or else one section of a data list."""
    settings = with_absolute_paths(settings)
    if settings.input:
        refuse_section(settings)
        skip = label_files_among_scans(settings.annotations, settings.input) if settings.annotations else ()
        sources, root = find_scans(settings.input, skip), settings.input
    elif data_list := _data_list(settings):
        sources = [case.source for case in _section(listed_scans(data_list, settings.dataset_dir), settings)]
        root = settings.dataset_dir or data_list.parent
    else:
        return []
    visits = {}
    if settings.visits:
        visits = read_visits(settings.visits, ScanNames(sources, root, scans_by_pseudonym(settings, sources)))
    sources = with_visits(list(with_true_patients(sources, {}).values()), visits, identify=settings.identify)
    return hidden_cases([Case(source) for source in sources], settings)


def cases_to_evaluate(settings: Settings, split: Record = (), folder: Path | None = None) -> list[Case]:
    """A data list's section, or else the scans that were not trained on: by `split`, or by that in `folder`."""
    whole = study(settings)
    cases, _ = labelled_cases(whole, settings)
    if whole.listed:
        return cases
    folder = folder if folder and (folder / SPLIT_FILE).exists() else settings.models
    return unseen_cases(cases, split or record_in_folder(folder, cases, with_checkpoint=False))


def cases_to_measure(settings: Settings) -> tuple[list[Case], list[Event]]:
    """Every scan, or one section; and the problems with labels that belong to no scan. A case may be `Unlabelled`."""
    if settings.input and settings.dataset_dir:
        raise LungdetError("Both input and dataset_dir name the scans to measure. Give only one.")
    if settings.input:
        if not settings.annotations:
            raise LungdetError("There is nothing to measure. Give --annotations, or use `lungdet detect`.")
        settings = replace(settings, dataset_dir=settings.input, data_list_file_path=None)
    whole = study(settings, log_warnings=False)
    _log_warnings([warning for warning in whole.warnings if warning.kind != "assumed_size"])  # they get theirs here
    if settings.section:
        listed = _section(_sections(whole), settings)
    else:
        testing = [case for case in whole.testing if not isinstance(case, Unlabelled) or case.problem in whole.problems]
        listed = [*whole.training, *whole.set_aside, *_sections(whole)["validation"], *testing]
    cases = list({case.source.scan_id: case for case in listed}.values())
    if not cases:
        raise LungdetError("No scan has labels, so there is nothing to measure. See --annotations and --unlisted.")
    _misfits(cases)
    problems = [event for event in whole.problems if event.is_error and "scan_id" not in event.details]
    _log_warnings(problems)
    return cases, problems


def labels_to_follow(settings: Settings) -> tuple[dict[str, Case] | None, list[str]]:
    """The labelled scans by their ids, or None without `annotations`; and why other labels are not used."""
    if not settings.annotations:
        return None, []
    cases, problems = cases_to_measure(replace(settings, unlisted="unlabelled"))
    return {case.source.scan_id: case for case in cases}, [problem.message for problem in problems]


def labelled_cases(whole: Study, settings: Settings) -> tuple[list[Case], list[Event]]:
    """The cases to score, and the events of their boxes that do not fit. Raises if the figures would be false."""
    require_sound_labels(whole)
    if whole.listed or settings.section:
        cases = _section(_sections(whole), settings)
    else:
        cases = whole.training
    if unlabelled := [case for case in cases if isinstance(case, Unlabelled)]:
        raise LungdetError(
            f"{len(unlabelled)} scans to score have no labels. The first: {unlabelled[0].problem.message}"
        )
    return cases, _misfits(cases)


def require_sound_labels(whole: Study) -> None:
    """Raise if any label is missing or unusable."""
    if whole.problems:
        raise LungdetError(
            f"{len(whole.problems)} labels are missing or unusable, which would falsify the figures; `lungdet check` "
            f"lists them. The first: {whole.problems[0].message}"
        )


def refuse_section(settings: Settings) -> None:
    """Raise if `section` is given. For scans that come from no data list."""
    if settings.section:
        raise LungdetError("--section chooses from a data list, and the scans do not come from one. Remove it.")


def _misfits(cases: Sequence[Case]) -> list[Event]:
    with_boxes, events = [case for case in cases if len(case.nodules)], []
    for case in with_boxes:
        with suppress(LungdetError):  # a scan that cannot be opened fails later, and scoring can do without it
            grid = open_scan(case.source).grid
            events += box_problems(case, grid.shape, grid.affine)
    require_right_convention(len(with_boxes), events)
    return events


def _sections(whole: Study) -> dict[str, list[Case]]:
    """As the data list has them. Without a validation section, a study has its test scans in that place."""
    validation = [] if whole.validation is whole.testing else whole.validation
    return {"validation": validation, "testing": whole.testing}


def _section(sections: Mapping[str, list[Case]], settings: Settings) -> list[Case]:
    name = settings.section or ("testing" if sections["testing"] and not sections["validation"] else "validation")
    if not sections[name]:
        if not _data_list(settings):
            refuse_section(settings)
        raise LungdetError(f"{_data_list(settings)} has no scans under '{name}'. List the scans to run there.")
    if sections["testing"] and not settings.section:
        log.info("Using the %d scans of the %s section (see --section).", len(sections[name]), name)
    return sections[name]


def _data_list(settings: Settings) -> Path | None:
    default = settings.bundle_root / _ZOO_LIST
    if not settings.data_list_file_path and not settings.annotations and default.exists():
        return default
    return settings.data_list_file_path
