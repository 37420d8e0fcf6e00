"""Checking scans and labels before training: every problem at once, and a picture of each label."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from lungdet.errors import LungdetError
from lungdet.labels.checks import box_problems, coinciding_box_problems, empty_box_problems, overlap_problems
from lungdet.labels.split import training_and_test
from lungdet.labels.study import Study, Unlabelled
from lungdet.model.anchor_levels import anchors_for_levels
from lungdet.model.recipe import DEFAULT_PATCH, DEFAULT_RECIPE, Recipe
from lungdet.output.folder import archive
from lungdet.output.report.pages import write_label_report
from lungdet.planning.anchors import coverage
from lungdet.planning.description import describe_plan, log_coverage, log_plan
from lungdet.planning.planner import planned_recipe, require_sizes
from lungdet.planning.survey import label_sizes, survey
from lungdet.records import Case, Event
from lungdet.scans.plausibility.window import check_window, share_within, sparse_values
from lungdet.scans.reading import read_scan
from lungdet.settings import Settings
from lungdet.tasks import inputs
from lungdet.tasks.privacy import hidden_study

logger = logging.getLogger(__name__)

# Training goes on despite these warnings, but they need a decision.
FAILING_WARNINGS = ("patient_overlap", "sizes_lost")
MOST_REPEATS = 5  # a warning that more scans share is logged once


def run(settings: Settings) -> None:
    start = _starting_recipe(settings)
    named = inputs.study_with_names(settings)
    study = hidden_study(named, settings)
    for event in (*named.problems, *named.warnings) if settings.pseudonyms else ():
        print(event.message, file=sys.stderr)  # not to the log, which is a file
    training, _ = training_and_test(study, settings)
    recipe = planned_recipe(start, settings, survey(training), automatic=not settings.weights)
    if recipe.domain != "chest" or settings.weights or settings.domain:  # else they may be for fine-tuning on masses
        require_sizes([*study.training, *study.validation], recipe)
    recipe = anchors_for_levels(recipe, recipe.strides, None)  # refuses those that the levels cannot share
    sizes_mm = label_sizes(training)
    recipe = replace(recipe, coverage=coverage(recipe, sizes_mm))
    warnings = [*log_plan(recipe), *log_coverage(recipe, len(sizes_mm))]
    archive(settings.outputs, ["report.html"], inputs=inputs.given_paths(settings))
    check(study, settings.outputs, recipe, warnings)


def _starting_recipe(settings: Settings) -> Recipe:
    if not settings.weights and settings.architecture in (None, DEFAULT_RECIPE.architecture):
        return replace(DEFAULT_RECIPE, patch_size=DEFAULT_PATCH)
    from lungdet.tasks.networks import find_weights  # these import torch, which takes seconds
    from lungdet.tasks.recipes import starting_recipe

    return starting_recipe(settings, find_weights(settings, for_training=True))


def check(study: Study, output_dir: Path, recipe: Recipe = DEFAULT_RECIPE, plan_warnings: Sequence[Event] = ()) -> None:
    """Write `report.html`, then raise if there was any problem. Warnings, such as thick slices, are none."""
    held_out = list(dict.fromkeys([*study.validation, *study.testing]))
    cases = [*study.training, *held_out]
    events: dict[str, list[Event]] = defaultdict(list)
    for event in (*plan_warnings, *study.problems, *study.warnings, *overlap_problems(study.training, held_out)):
        events[event.details.get("scan_id", "")].append(event)
    for case in tqdm(cases, desc="Checking", unit="scan", disable=None):
        known = events[case.source.scan_id]
        known += [event for event in _examine(case, recipe) if event not in known]

    everything = [event for group in events.values() for event in group]
    problems = [event for event in everything if _is_problem(event)]
    _log_warnings([event for event in everything if not _is_problem(event)])
    for event in problems:
        logger.error("%s", event.message)
    by_scan = {name: group for name, group in events.items() if group}
    plan = describe_plan(recipe) if recipe.decisions else None
    write_label_report(output_dir, cases, by_scan, read_scan, FAILING_WARNINGS, plan)
    boxes, report = sum(len(case.nodules) for case in cases), output_dir / "report.html"
    if problems:
        raise LungdetError(f"The check found {len(problems)} problem(s). They are listed above, and in {report}.")
    logger.info(
        "No problem in %d scans with %d boxes. See that each box is on its nodule in %s.", len(cases), boxes, report
    )


def _examine(case: Case, recipe: Recipe) -> list[Event]:
    try:
        scan = read_scan(case.source, recipe.profile)
    except LungdetError as error:
        return [Event("unreadable_scan", str(error), "failed")]
    share = share_within(sparse_values(scan.hu), recipe.window_hu)
    unseen = check_window(share, recipe.window_share or 0, recipe.window_hu, str(case.source.path))
    if isinstance(case, Unlabelled):  # among the study's problems already, unless it is a test scan
        return [*scan.events, *unseen]
    misfits = [*box_problems(case, scan.hu.shape, scan.affine), *empty_box_problems(case, scan)]
    return [*scan.events, *unseen, *misfits, *coinciding_box_problems(case)]


def _log_warnings(warnings: list[Event]) -> None:
    by_kind = defaultdict(list)
    for event in warnings:
        by_kind[event.kind].append(event.message)
    for kind, messages in by_kind.items():
        if len(messages) > MOST_REPEATS:
            messages = [f"{len(messages)} warnings of the kind {kind} are in the report. The first: {messages[0]}"]
        for message in messages:
            logger.warning("%s", message)


def _is_problem(event: Event) -> bool:
    return event.is_error or event.kind in FAILING_WARNINGS
