"""The tasks. Each is one entry here, and a module of the same name in `tasks/` with a function `run`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    """One entry of `TASKS`."""

    summary: str
    configs: tuple[str, ...] = ()  # the files that define its parts
    engine: str | None = None  # the id of the part that it runs; None if it needs no model


TASKS = {
    "demo": Task("Make phantoms, train, evaluate, detect and follow up"),
    "check": Task("List every problem in scans and labels, and draw the labels"),
    "train": Task("Train, fine-tune or cross-validate", ("train.json",), "train#trainer"),
    "train_second_stage": Task(
        "Train the classifiers and the mass network that follow a detector", ("train_second_stage.json",), "trainer"
    ),
    "train_measurement": Task(
        "Train or fine-tune the network that outlines findings", ("train_measurement.json",), "trainer"
    ),
    "evaluate": Task(
        "Detect in labelled scans, and score the result", ("train.json", "evaluate.json"), "validate#evaluator"
    ),
    "detect": Task("Find nodules in scans", ("inference.json",), "evaluator"),
    "follow_up": Task(
        "Follow each patient's nodules over time: growth and Lung-RADS", ("follow_up.json",), "evaluator"
    ),
    "review": Task("Judge findings in a browser, with the scan under the mouse wheel"),
    "measure": Task("Outline and measure your own annotations, without detecting", ("measure.json",), "measurer"),
    "score": Task("Score any tool's predictions, without a model", ("score.json",)),
    "clear_cache": Task("Remove the copies of scans that training has cached"),
}
