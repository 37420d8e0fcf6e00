"""What surrounds every task: the check of its keys, its ranks, its folders and its log."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.output.folder import SCORES, claimed, logged, mark_pseudonymous
from lungdet.settings import KEYS, Settings

log = logging.getLogger(__name__)


def check_keys(task: str, settings: Settings, given: Collection[str]) -> None:
    """Refuse combinations that would fail late, or quietly do something else than was asked."""
    unused = [name for name in given if task not in KEYS[name].metadata["tasks"]]
    unused = [name for name in unused if getattr(settings, name) != KEYS[name].default]
    for name in {"input", "pseudonyms", "folds"} & set(unused):
        raise LungdetError(
            f"{name} is a key of {' and '.join(KEYS[name].metadata['tasks'])}, not of {task}. Leave it out."
        )
    if unused:
        log.warning("%s does not use %s.", task, ", ".join(unused))
    if task != "score" and not 0 <= (settings.threshold or 0) <= 1:  # another tool's scores may be logits
        raise LungdetError(f"threshold is {settings.threshold}, but scores lie between 0 and 1. Give one of those.")
    if "sr" in settings.export and not find_spec("highdicom"):
        raise LungdetError("--export sr needs highdicom. Install it with `pip install highdicom`.")
    if "sr" in settings.export and settings.pseudonyms:
        raise LungdetError("A structured report names its patient, which pseudonyms forbids. Run the two apart.")
    if Path(settings.output_filename).name != settings.output_filename:
        raise LungdetError(f"output_filename is {settings.output_filename}. Give a name alone, and --output_dir.")
    if settings.output_filename in (*SCORES, "detections.csv", "scans.csv", "run.json", "health.jsonl"):
        raise LungdetError(
            f"output_filename is {settings.output_filename}, the name of another output. Choose another."
        )


@contextmanager
def workspace(task: str, settings: Settings) -> Iterator[None]:
    """Hold the folders that the task writes, and log into them."""
    folders = {settings.outputs.resolve(), *([settings.models.resolve()] if task == "train" else [])}
    with ExitStack() as stack:
        for folder in folders:
            stack.enter_context(claimed(folder))
        mark_pseudonymous(settings.outputs, settings.pseudonyms is not None)
        stack.enter_context(logged(settings.outputs))
        yield


@contextmanager
def on_every_rank(task: str, settings: Settings) -> Iterator[None]:
    """For a task with a model: join any other ranks, and leave the folders and the log to the first."""
    from lungdet import distributed
    from lungdet.devices import choose_device

    with distributed.process_group(choose_device(settings.device), settings.rank_timeout_minutes):
        if not distributed.is_main_process():
            logging.getLogger("lungdet").setLevel(logging.ERROR)
        # The readers name the files that they pass over.
        for name in ("lungdet.scans", "lungdet.labels"):
            logging.getLogger(name).setLevel(logging.ERROR if settings.pseudonyms else logging.NOTSET)
        with workspace(task, settings) if distributed.is_main_process() else nullcontext():
            yield


def run_without_model(task: str, settings: Settings) -> None:
    """`check` and `score`, which need neither torch nor MONAI."""
    with workspace(task, settings):
        import_module(f"lungdet.tasks.{task}").run(settings)
