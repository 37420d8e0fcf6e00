"""The `lungdet` command. It imports torch and MONAI, which take seconds, only where they are needed."""

import atexit
import gc
import json
import logging.config
import os
import sys
from collections.abc import Sequence
from typing import Any

from lungdet import __version__
from lungdet.errors import LungdetError, exit_on_error, suggest
from lungdet.settings import BUNDLE, KEYS, PART_IDS, SEARCHING, Settings, check_value, split_presets
from lungdet.task_table import TASKS

CONFIGS = BUNDLE / "configs"
_INPUTS = {
    **dict.fromkeys(("input", "dataset_dir", "annotations", "excluded"), "Put both into one folder, and give that."),
    "visits": "Put all rows into one table.",
    "data_list_file_path": "Give further lists as --extra_data_lists.",
    "extra_data_lists": "Write --extra_data_lists a.json,b.json.",
    "structures": "Write --structures a,b.",
    "weights": "For an ensemble, write --weights a.pt,b.pt.",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line, or print its help."""
    words = list(sys.argv[1:] if argv is None else argv)
    task = words[0] if words and words[0] in TASKS else None
    if not words or {"-h", "--help"} & set(words):
        sys.stdout.write(usage(task) + "\n")  # in one piece, so that `| head` breaks no pipe
        return
    if words == ["--version"]:
        print(__version__)
        return
    _tune_process(task)
    with exit_on_error():
        if task is None:
            raise LungdetError(
                f"'{words[0]}' is not a task.{suggest(words[0], TASKS)} Choose from: {', '.join(TASKS)}."
            )
        if task == "review" and words[1:] and not words[1].startswith("--"):
            words.insert(1, "--review_dir")
        keys = _keys(words[1:])
        if task in SEARCHING and isinstance(keys.get("input"), str):
            from lungdet.scans.read_ahead import read_headers_ahead

            read_headers_ahead(check_value("input", keys["input"]))
        run(task, keys)


def _tune_process(task: str | None) -> None:
    """Settings for a whole process, which the Python API leaves to its caller."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's large tensors: fewer page faults
    atexit.register(gc.freeze)  # collecting torch's modules at the exit takes half a second
    if task in (*SEARCHING, "measure"):
        gc.set_threshold(50_000)  # and during their import a third of one


@exit_on_error()
def run(task: str, keys: dict[str, Any]) -> None:
    """Do a task. The configs, and so MONAI, are loaded only if it has a trainer or the keys change a part."""
    logging.config.fileConfig(CONFIGS / "logging.conf", disable_existing_loggers=False)
    keys = dict(keys)
    if task == "demo":
        from lungdet.tasks import demo

        demo.run(keys, run)
        return
    presets, customised = [], False
    if TASKS[task].engine:
        presets = split_presets(str(keys.pop("preset", None) or ""))
        customised = bool(presets) or any(_needs_config(name, value) for name, value in keys.items())
    if not customised:
        settings = Settings.of(keys)  # refuses a bad key without the wait for MONAI's import
        if task in (*SEARCHING, "measure") or TASKS[task].engine is None:
            from lungdet.tasks.running import run_task

            run_task(task, settings, keys)
            return
    from lungdet.hosts.wiring import make_workflow

    workflow = make_workflow(task, presets, keys, set_logging=True)
    workflow.run()
    workflow.finalize()


def _needs_config(name: str, value: Any) -> bool:
    is_reference = str(value).startswith(("$", "@")) and not os.path.lexists(str(value))
    return "#" in name or "::" in name or name in (*PART_IDS, "tracking") or is_reference


def usage(task: str | None) -> str:
    """The help of one task, or of all."""
    lines = ["usage: lungdet TASK [--key value ...]", "", "For research, not for diagnosis.", "", "tasks:"]
    lines += [f"  {name:<20}{entry.summary}" for name, entry in TASKS.items() if task in (None, name)]
    presets = ", ".join(sorted(path.stem for path in CONFIGS.glob("*.yaml")))
    lines += ["", "keys, with their defaults:"]
    if task in (None, "demo") or TASKS[str(task)].engine:
        lines.append(f"  --preset [none]\n      Overlays on the config, such as a custom network: files, or {presets}")
        lines.append("  --tracking [none]\n      mlflow logs the run to a store in output_dir")
    for name, entry in KEYS.items():
        tasks = entry.metadata["tasks"]
        if task is None or task.replace("demo", "train") in tasks:
            default = entry.metadata["shown"] or ("none" if entry.default in (None, ()) else entry.default)
            scope = "" if task else f" ({', '.join(tasks)})"
            lines.append(f"  --{name} [{default}]\n      {entry.metadata['meaning']}{scope}")
    return "\n".join(lines)


def _keys(words: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value`, or `--key` alone for True. `--weights` also takes several words, as from a glob."""
    pairs: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("-", "_")
            if name in pairs:
                _repeated(name)
            values = pairs[name] = [value] if value else []
        elif values and values is pairs.get("weights"):
            values[0] += f",{word}"
        elif values is None or values:
            raise LungdetError(f"'{word}' belongs to no key. Write --key value, and quote a value that has spaces.")
        else:
            values.append(word)
    return {name: _value(name, given) for name, given in pairs.items()}


def _value(name: str, words: list[str]) -> Any:
    """A key checks its own text. Any other id takes JSON, or else what MONAI's command would make of it."""
    if not words:
        return True
    if words == ["None"]:
        return None
    if name in (*KEYS, "preset"):
        return words[0]
    from fire.parser import DefaultParseValue

    try:
        return json.loads(words[0])
    except ValueError:
        return DefaultParseValue(words[0])


def _repeated(name: str) -> None:
    """Scripts append settings to override earlier ones. Whoever repeats an input means both, and would lose one."""
    if name in _INPUTS:
        raise LungdetError(f"--{name} is given twice, and one would be ignored. {_INPUTS[name]}")
    print(f"lungdet: warning: --{name} is given again, and only the last counts.", file=sys.stderr)
