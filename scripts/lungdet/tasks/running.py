"""What surrounds every task: the check of its keys, its ranks, its folders and its log."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any

from lungdet.errors import LungdetError, root_cause, traceback_without_message
from lungdet.key_values import OFF
from lungdet.output.folder import AGREEMENT, DETECTIONS, SCORES, TABLES, claimed, logged, mark_pseudonymous
from lungdet.preprocess.cache_folder import cache_folder, trim_cache
from lungdet.settings import KEYS, TRAINING, Settings
from lungdet.task_table import TASKS

log = logging.getLogger(__name__)


def run_task(task: str, settings: Settings, given: Collection[str], config: Any = None) -> None:
    """`given` are the keys that were set. `config` is the `BundleConfig` that builds the task's parts, if any."""
    with task_context(task, settings, given, config):
        run = import_module(f"lungdet.tasks.{task}").run
        if TASKS[task].engine is None:
            run(settings)
        else:
            run(settings, config)


@contextmanager
def task_context(task: str, settings: Settings, given: Collection[str], config: Any) -> Iterator[None]:
    """Check the keys, join the ranks, lock the folders and keep the log."""
    unused = check_keys(task, settings, given)
    with ExitStack() as stack:
        if settings.pseudonyms:
            from lungdet.cohort.privacy import nameless_reader_logs

            stack.enter_context(nameless_reader_logs())
        if TASKS[task].engine is not None:
            stack.enter_context(_on_every_rank(task, settings))
        elif task in KEYS["output_dir"].metadata["tasks"]:
            stack.enter_context(_workspace(task, settings))
        for warning in (*unused, *(config.warnings if config else ())):
            log.warning("%s", warning)
        yield


def check_keys(task: str, settings: Settings, given: Collection[str]) -> list[str]:
    """Refuse combinations that would fail late or do something else than was asked. Returns warnings."""
    unused = [name for name in given if task not in KEYS[name].metadata["tasks"]]
    unused = [name for name in unused if getattr(settings, name) != KEYS[name].default]
    for name in {"input", "pseudonyms", "folds"} & set(unused):
        raise LungdetError(
            f"{name} is a key of {' and '.join(KEYS[name].metadata['tasks'])}, not of {task}. Leave it out."
        )
    if task != "score" and not 0 <= (settings.threshold or 0) <= 1:  # another tool's scores may be logits
        raise LungdetError(f"threshold is {settings.threshold}, but scores lie between 0 and 1. Give one of those.")
    if settings.pseudonyms:
        _check_pseudonyms(task, settings)
    if {"masks", "seg"} & set(settings.export) and settings.measurement == OFF:
        raise LungdetError(
            "masks and seg hold the findings' outlines, which need measurement. Turn it on, or export slicer or sr."
        )
    if task in TRAINING and task != "train" and os.environ.get("WORLD_SIZE", "1") != "1":
        raise LungdetError(f"{task} runs in one process. Start it without torchrun.")
    if Path(settings.output_filename).name != settings.output_filename:
        raise LungdetError(f"output_filename is {settings.output_filename}. Give a name alone, and --output_dir.")
    if settings.output_filename in (*SCORES, *AGREEMENT, *DETECTIONS, *TABLES):
        raise LungdetError(
            f"output_filename is {settings.output_filename}, the name of another output. Choose another."
        )
    if settings.input and settings.data_list_file_path:
        unused.append("data_list_file_path, as input is given")
    warnings = [f"{task} does not use {', '.join(unused)}."] if unused else []
    if settings.identify and settings.pseudonyms:
        warnings.append("identify has no effect, as pseudonyms hides every PatientID and date.")
    return warnings


def _check_pseudonyms(task: str, settings: Settings) -> None:
    if {"sr", "seg"} & set(settings.export):
        raise LungdetError(
            "A DICOM structured report or SEG names its patient, which pseudonyms forbids. Use separate runs."
        )
    if settings.background:
        raise LungdetError("The scans of background get no pseudonyms, and the log would name them. Leave one out.")
    key = Path(os.path.realpath(str(settings.pseudonyms)))
    for folder in _folders(task, settings):
        if key.is_relative_to(folder):
            raise LungdetError(
                f"The key {settings.pseudonyms} holds the real names, and would be shared with {folder}. "
                "Give --pseudonyms a file outside that folder, and move an existing key there."
            )


def _folders(task: str, settings: Settings) -> set[Path]:
    return {settings.outputs.resolve(), *([settings.models.resolve()] if task in TRAINING else [])}


def _key_id(settings: Settings) -> str | None:
    if settings.pseudonyms is None:
        return None
    from lungdet.scans.pseudonyms import Key

    return Key(settings.pseudonyms).id


def _trim_cache(settings: Settings) -> None:
    folder = cache_folder(settings.cache_dir)
    if freed := trim_cache(folder, 1e9 * settings.cache_gb):
        log.info("Removed %.1f GB from %s, to keep it within --cache_gb %g.", freed / 1e9, folder, settings.cache_gb)


@contextmanager
def _workspace(task: str, settings: Settings) -> Iterator[None]:
    """Lock the folders that the task writes, and log into them."""
    with ExitStack() as stack:
        for folder in _folders(task, settings):
            stack.enter_context(claimed(folder))
        mark_pseudonymous(settings.outputs, _key_id(settings))
        stack.enter_context(logged(settings.outputs))
        if task in KEYS["cache_gb"].metadata["tasks"]:
            stack.callback(_trim_cache, settings)
        try:
            yield
        except Exception as error:
            if not isinstance(cause := root_cause(error), LungdetError):
                message = "" if settings.pseudonyms else f"\n{cause}"
                log.error("%s%s", traceback_without_message(cause), message)
            raise


@contextmanager
def _on_every_rank(task: str, settings: Settings) -> Iterator[None]:
    """For a task with a model: join any other ranks, and leave the folders and the log to the main process."""
    from lungdet import distributed
    from lungdet.devices import choose_device

    with distributed.process_group(choose_device(settings.device), settings.rank_timeout_minutes):
        if not distributed.is_main_process():
            logging.getLogger("lungdet").setLevel(logging.ERROR)
        with _workspace(task, settings) if distributed.is_main_process() else nullcontext():
            yield
