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
from lungdet.output.folder import AGREEMENT, DETECTIONS, FINDINGS, SCORES, claimed, logged, mark_pseudonymous
from lungdet.settings import KEYS, TRAINING, Settings
from lungdet.tasks import TASKS

log = logging.getLogger(__name__)


def run_task(task: str, settings: Settings, given: Collection[str], config: Any = None) -> None:
    """`given` are the keys that were set. `config` is the `BundleConfig` that builds the task's parts, if any."""
    unused = check_keys(task, settings, given)
    with _workspace(task, settings) if TASKS[task].engine is None else _on_every_rank(task, settings):
        for warning in (*unused, *(config.warnings if config else ())):
            log.warning("%s", warning)
        run = import_module(f"lungdet.tasks.{task}").run
        if TASKS[task].engine is None:
            run(settings)
        else:
            run(settings, config)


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
    if {"sr", "seg"} & set(settings.export) and settings.pseudonyms:
        raise LungdetError(
            "A DICOM structured report or SEG names its patient, which pseudonyms forbids. Use separate runs."
        )
    if {"masks", "seg"} & set(settings.export) and settings.measurement == OFF:
        raise LungdetError(
            "masks and seg hold the findings' outlines, which need measurement. Turn it on, or export slicer or sr."
        )
    if task in TRAINING and task != "train" and os.environ.get("WORLD_SIZE", "1") != "1":
        raise LungdetError(f"{task} runs in one process. Start it without torchrun.")
    if task in TRAINING and settings.precision == "int8":
        raise LungdetError("precision is int8, which is only for detect and evaluate. Train in another precision.")
    if Path(settings.output_filename).name != settings.output_filename:
        raise LungdetError(f"output_filename is {settings.output_filename}. Give a name alone, and --output_dir.")
    if settings.output_filename in (*SCORES, *AGREEMENT, *DETECTIONS, FINDINGS):
        raise LungdetError(
            f"output_filename is {settings.output_filename}, the name of another output. Choose another."
        )
    if settings.input and settings.data_list_file_path:
        unused.append("data_list_file_path, as input is given")
    return [f"{task} does not use {', '.join(unused)}."] if unused else []


@contextmanager
def _workspace(task: str, settings: Settings) -> Iterator[None]:
    """Lock the folders that the task writes, and log into them."""
    folders = {settings.outputs.resolve(), *([settings.models.resolve()] if task in TRAINING else [])}
    with ExitStack() as stack:
        for folder in folders:
            stack.enter_context(claimed(folder))
        mark_pseudonymous(settings.outputs, settings.pseudonyms is not None)
        stack.enter_context(logged(settings.outputs))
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
        for name in ("lungdet.scans", "lungdet.labels"):  # they log the names of files
            logging.getLogger(name).setLevel(logging.ERROR if settings.pseudonyms else logging.NOTSET)
        with _workspace(task, settings) if distributed.is_main_process() else nullcontext():
            yield
