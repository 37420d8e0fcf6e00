"""The `lungdet` command. It imports torch and MONAI, which take seconds, only where they are needed."""

import logging.config
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lungdet import __version__
from lungdet.errors import LungdetError, exit_on_error, suggest
from lungdet.settings import BUNDLE, KEYS, Settings

CONFIGS = BUNDLE / "configs"
TASKS = {
    "demo": "Make phantoms, train, evaluate and detect",
    "check": "List every problem in scans and labels, and draw the labels",
    "train": "Train, fine-tune or cross-validate",
    "evaluate": "Detect in labelled scans, and score the result",
    "detect": "Find nodules in scans",
    "score": "Score any tool's predictions, without a model",
}
_FILES = {"train": ["train.json"], "evaluate": ["train.json", "evaluate.json"], "detect": ["inference.json"]}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    task = words[0] if words and words[0] in TASKS else None
    if not words or {"-h", "--help"} & set(words):
        sys.stdout.write(usage(task) + "\n")  # in one piece, so that `| head` breaks no pipe
        return
    if words == ["--version"]:
        print(__version__)
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors: fewer page faults
    with exit_on_error():
        if task is None:
            raise LungdetError(
                f"'{words[0]}' is not a task.{suggest(words[0], TASKS)} Choose from: {', '.join(TASKS)}."
            )
        run(task, _keys(words[1:]))


@exit_on_error()
def run(task: str, keys: dict[str, Any]) -> None:
    logging.config.fileConfig(CONFIGS / "logging.conf", disable_existing_loggers=False)
    keys = dict(keys)
    if task == "demo":
        from lungdet.tasks.demo import demo

        demo(keys, run)
        return
    presets = [_preset(name) for name in str(keys.pop("preset", "")).split(",") if name]
    plain = {name: value for name, value in keys.items() if "#" not in name and not str(value).startswith(("$", "@"))}
    if task not in _FILES or (task == "detect" and len(plain) == len(keys) and not presets):
        _run_directly(task, keys)
        return
    if not presets:  # a preset may define keys of its own
        Settings.of(plain)  # refuses a bad key without the wait for MONAI's import
    _run_configs(task, [str(CONFIGS / name) for name in _FILES[task]] + presets, keys)


def _run_directly(task: str, keys: dict[str, Any]) -> None:
    from lungdet.tasks.running import check_keys, on_every_rank, run_without_model

    check_keys(task, settings := Settings.of(keys), keys)
    if task != "detect":
        run_without_model(task, settings)
        return
    from lungdet.tasks.detect import detect, plain_cohort

    with on_every_rank(task, settings):
        detect(plain_cohort(settings))


def _run_configs(task: str, files: list[str], keys: dict[str, Any]) -> None:
    from monai.bundle import ConfigWorkflow

    try:
        workflow = ConfigWorkflow(files, workflow_type="infer" if task == "detect" else "train", **keys)
    except KeyError as error:
        raise LungdetError(f"The configs have no part {error}. Correct that override.") from error
    workflow.initialize()
    workflow.run()


def usage(task: str | None) -> str:
    lines = ["usage: lungdet TASK [--key value ...]", "", "For research, not for diagnosis.", "", "tasks:"]
    lines += [f"  {name:<10}{meaning}" for name, meaning in TASKS.items() if task in (None, name)]
    presets = ", ".join(sorted(path.stem for path in CONFIGS.glob("*.yaml")))
    lines += [
        "",
        "keys, with their defaults:",
        f"  --preset [none]\n      A YAML overlay for training: a file, or {presets}",
    ]
    for name, entry in KEYS.items():
        tasks = entry.metadata["tasks"]
        if task is None or task.replace("demo", "train") in tasks:
            default = entry.metadata["shown"] or ("none" if entry.default in (None, ()) else entry.default)
            scope = "" if task else f" ({', '.join(tasks)})"
            lines.append(f"  --{name} [{default}]\n      {entry.metadata['meaning']}{scope}")
    return "\n".join(lines)


def _keys(words: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value`, or `--key` alone for True."""
    from fire.parser import DefaultParseValue

    pairs: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            values = pairs[name.replace("-", "_")] = [value] if value else []
        elif values is None or values:
            raise LungdetError(f"'{word}' belongs to no key. Write --key value, and quote a value that has spaces.")
        else:
            values.append(word)
    keys = {name: None if given == ["None"] else given[0] if given else True for name, given in pairs.items()}
    # Settings converts the values of its own keys; those of nested parts are read as MONAI's command reads them.
    return {name: DefaultParseValue(str(value)) if "#" in name else value for name, value in keys.items()}


def _preset(name: str) -> str:
    for path in (CONFIGS / f"{name}.yaml", Path(name)):
        if path.is_file():
            return str(path)
    known = sorted(path.stem for path in CONFIGS.glob("*.yaml"))
    raise LungdetError(f"preset is '{name}', which is neither a file nor one of {', '.join(known)}.")
