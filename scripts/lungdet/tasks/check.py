"""The check before the work: every problem of a study at once, and a picture of each label."""

import logging
from collections import defaultdict
from pathlib import Path

from tqdm import tqdm

from lungdet.errors import LungdetError
from lungdet.labels.checks import box_problems, empty_box_problems, overlap_problems
from lungdet.labels.study import Study, Unlabelled
from lungdet.output.folder import archive
from lungdet.output.report.pages import write_label_report
from lungdet.records import Case, Event
from lungdet.scans.reading import read_scan
from lungdet.settings import Settings
from lungdet.tasks import inputs

logger = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    study = inputs.study(settings)
    archive(settings.outputs, ["report.html"])
    check(study, settings.outputs)


def check(study: Study, output_dir: Path) -> None:
    """Write `report.html`, then raise if there was any problem. Warnings, such as thick slices, are none."""
    cases = [*study.training, *study.validation]
    events: dict[str, list[Event]] = defaultdict(list)
    for event in (*study.problems, *overlap_problems(study.training, study.validation)):
        events[event.details.get("scan_id", "")].append(event)
    for case in tqdm(cases, desc="Checking", unit="scan", disable=None):
        known = events[case.source.scan_id]
        known += [event for event in _examine(case) if event not in known]

    everything = [event for group in events.values() for event in group]
    problems = [event for event in everything if _is_problem(event)]
    for event in everything:
        logger.log(logging.ERROR if _is_problem(event) else logging.WARNING, "%s", event.message)
    write_label_report(output_dir, cases, {name: group for name, group in events.items() if group}, read_scan)
    boxes, report = sum(len(case.nodules) for case in cases), output_dir / "report.html"
    if problems:
        raise LungdetError(f"The check found {len(problems)} problem(s). They are listed above, and in {report}.")
    logger.info(
        "No problem in %d scans with %d boxes. See that each box is on its nodule in %s.", len(cases), boxes, report
    )


def _examine(case: Case) -> list[Event]:
    try:
        scan = read_scan(case.source)
    except LungdetError as error:
        return [Event("unreadable_scan", str(error), "failed")]
    if isinstance(case, Unlabelled):  # among the study's problems already
        return list(scan.events)
    return [*scan.events, *box_problems(case, scan.hu.shape, scan.affine), *empty_box_problems(case, scan)]


def _is_problem(event: Event) -> bool:
    return event.status in ("degenerate", "failed") or event.kind == "patient_overlap"
