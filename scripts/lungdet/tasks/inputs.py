"""The scans and labels that the keys point to."""

import logging
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.labels.study import Study, load_study
from lungdet.records import Case
from lungdet.scans.discovery import find_scans
from lungdet.settings import SPLIT_FILE, Settings

log = logging.getLogger(__name__)

_ZOO_LIST = Path("LUNA16_datasplit", "dataset_fold0.json")  # where the model zoo's bundle looks


def study(settings: Settings) -> Study:
    return load_study(
        dataset_dir=settings.dataset_dir,
        data_list=_data_list(settings),
        annotations=settings.annotations,
        excluded=settings.excluded,
        unlisted=settings.unlisted,
    )


def study_to_train_on(settings: Settings) -> Study:
    """Empty if no key names any data: hosts build a bundle's parts without, or bring their own."""
    given = _data_list(settings) or settings.dataset_dir or settings.annotations
    return study(settings) if given else Study([], [], listed=True)


def cases_to_detect(settings: Settings) -> list[Case]:
    if settings.input:
        return [Case(source) for source in find_scans(settings.input)]
    if not _data_list(settings):
        return []
    return [Case(case.source) for case in _validation(study(settings), settings)]


def cases_to_score(settings: Settings) -> list[Case]:
    """A list's validation section, or without a list every scan."""
    whole = study(settings)
    require_sound_labels(whole)
    return _validation(whole, settings) if whole.listed else whole.training


def cases_to_evaluate(settings: Settings) -> list[Case]:
    """As for scoring, but without a list only the share that training kept back from these scans, if it did."""
    cases = cases_to_score(settings)
    if not _data_list(settings) and (split := settings.models / SPLIT_FILE).exists():
        kept_back = {case.source.scan_id for case in load_study(data_list=split).validation}
        if chosen := [case for case in cases if case.source.scan_id in kept_back]:
            log.info("Evaluating the %d of %d scans that %s kept back.", len(chosen), len(cases), split)
            return chosen
    return cases


def require_sound_labels(whole: Study) -> None:
    if whole.problems:
        raise LungdetError(
            f"{len(whole.problems)} labels are missing or unusable, which would falsify the figures; `lungdet check` "
            f"lists them. The first: {whole.problems[0].message}"
        )


def _validation(whole: Study, settings: Settings) -> list[Case]:
    if not whole.validation:
        raise LungdetError(f"{_data_list(settings)} has no scans under 'validation'. List the scans to run there.")
    return whole.validation


def _data_list(settings: Settings) -> Path | None:
    default = settings.bundle_root / _ZOO_LIST
    return settings.data_list_file_path or (default if default.exists() and not settings.annotations else None)
