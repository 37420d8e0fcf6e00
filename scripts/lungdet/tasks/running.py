"""What surrounds every task: the check of its keys, its ranks, its folders and its log."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.output.folder import SCORES, claimed, clear, logged, mark_pseudonymous
from lungdet.settings import KEYS, Settings
from lungdet.tasks import inputs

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
    from lungdet.engine import ranks
    from lungdet.engine.precision import choose_device

    with ranks.joined(choose_device(settings.device), settings.rank_timeout_minutes):
        if not ranks.writes():
            logging.getLogger("lungdet").setLevel(logging.ERROR)
        # The readers name the files that they pass over.
        logging.getLogger("lungdet.data").setLevel(logging.ERROR if settings.pseudonyms else logging.NOTSET)
        with workspace(task, settings) if ranks.writes() else nullcontext():
            yield


def run_without_model(task: str, settings: Settings) -> None:
    """`check` and `score`, which need neither torch nor MONAI."""
    with workspace(task, settings):
        if task == "check":
            from lungdet.tasks.check import check

            study = inputs.study(settings)
            clear(settings.outputs, ["report.html"])
            check(study, settings.outputs)
            return
        from lungdet.tasks.score import score

        if settings.predictions is None:
            raise LungdetError("There is nothing to score. Give a CSV or JSON file of marks with --predictions.")
        with_scans = settings.data_list_file_path or settings.dataset_dir
        score(
            predictions=settings.predictions,
            cases=inputs.cases_to_score(settings) if with_scans else None,
            annotations=settings.annotations,
            excluded=None if with_scans else settings.excluded,
            scans=settings.scans,
            compare=settings.compare,
            output_dir=settings.outputs,
            seed=settings.seed,
            threshold=settings.threshold,
        )
