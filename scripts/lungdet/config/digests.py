"""Digests of the parts that shape a task's result, so that a resume can tell whether one has changed."""

import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from lungdet import __version__
from lungdet.config.checks import locate_target
from lungdet.config.ids import ConfigIds, components, keys_read_by, used_by
from lungdet.settings import KEYS

# These shape no result themselves.
_PLUMBING = ("handlers", "dataloader", "train#handlers", "train#dataloader", "validate#handlers", "validate#dataloader")
_NOT_OF_THE_PART = ("_desc_", "data", "max_epochs", "fold_index")  # these are compared separately, or may change
_LIBRARIES = ("lungdet", "monai", "torch", "ignite", "numpy", "builtins")


def describe_parts(config: ConfigIds, parser: ConfigParser) -> dict[str, Any]:
    """`digests` has a hash for each part and for the user's source files. `overridden` lists the changed parts."""
    plumbing = [name for name in _PLUMBING if config.uses(name)]
    roots = [config.engine, "initialize", *(name.replace("dataloader", "dataset") for name in plumbing)]
    if "validate#handlers" in plumbing:
        roots.append("validate#evaluator")
    names = used_by(config.ids, roots, skip=_PLUMBING) - KEYS.keys()
    if config.task == "train":
        names |= set(plumbing)
    contents = {name: _without_incidentals(config.ids[name]) for name in sorted(names)}
    defaults = {name: _without_incidentals(content) for name, content in config.defaults.items()}
    overridden = [name for name in contents if config.overrides(name) and contents[name] != defaults.get(name)]

    digests = {name: _digest(content) for name, content in contents.items()}
    digests["source files"] = _digest([_digest(path.read_bytes()) for path in _source_files(contents, parser)])
    if config.task != "train":
        readers = overridden
    elif "lr_scheduler" in overridden:
        # A resume applies other changed keys, but restores a torch schedule and its learning rates as they were.
        readers = ["optimizer", "lr_scheduler"]
    else:
        readers = []
    for name in readers:
        for key in keys_read_by(contents.get(name)):
            digests[f"{key} for {name}"] = _digest(parser.get_parsed_content(key))
    return {"layout": __version__, "digests": digests, "overridden": overridden}


def _source_files(contents: dict[str, Any], parser: ConfigParser) -> list[Path]:
    """The files that define the user's own parts."""
    objects = [locate_target(path, component) for path, component in components(contents)]
    files = set()
    for module in filter(None, map(inspect.getmodule, [*objects, *parser.globals.values()])):
        if module.__name__.partition(".")[0] not in _LIBRARIES and getattr(module, "__file__", None):
            files.add(Path(str(module.__file__)))
    return sorted(path for path in files if path.is_file())


def _without_incidentals(content: Any) -> Any:
    if not isinstance(content, dict):
        return content
    return {name: value for name, value in content.items() if name not in _NOT_OF_THE_PART}


def _digest(content: Any) -> str:
    if not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True, default=repr).encode()
    return hashlib.sha256(content).hexdigest()[:16]
