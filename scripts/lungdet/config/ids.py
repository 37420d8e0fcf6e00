"""The ids of a parsed config: which of them a task uses, and which a user has overridden."""

from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from typing import Any

from monai.bundle import ConfigParser, ReferenceResolver

from lungdet.settings import BUNDLE, KEYS
from lungdet.task_table import TASKS

_KEYS_OF_PROPERTY: dict[str, tuple[str, ...]] = {
    "network_precision": ("precision", "amp"),
    "windowing": ("window_mode",),
}
_LABEL_KEYS = ("data_list_file_path", "annotations", "excluded", "visits", "identify")
# The parts that read which scans to use from `settings`.
KEYS_OF_TARGET = {
    "lungdet.training_study": _LABEL_KEYS,
    "lungdet.measurement_study": _LABEL_KEYS,
    "lungdet.evaluation_cases": _LABEL_KEYS,
    "lungdet.detection_cases": ("input", "data_list_file_path", "visits", "identify"),
    "lungdet.Split": ("val_share", "test_share"),
}
_READ_BY_TASKS = {"seed", "device", "resume", "epochs"}
_READ_BY_TASKS |= {"bundle_root", "output_dir", "ckpt_dir", "dataset_dir", "cache_dir"}
_SECTIONS = ("train", "validate")


class ConfigIds:
    """The ids of a task's config, and those of the bundle's own files for that task."""

    def __init__(self, config: dict[str, Any], task: str) -> None:
        self.task = task
        self.engine = TASKS[task].engine or "settings"
        self.ids = split_ids(config)
        self.defaults = default_ids(TASKS[task].configs)

    def uses(self, name: str, by: str | None = None) -> bool:
        """Whether the id `by` refers to `name`, directly or not. By default `by` is the task's engine."""
        return name in used_by(self.ids, [by or self.engine])

    def overrides(self, name: str) -> bool:
        """Whether the user has added this id, or changed it from the bundle's own."""
        content = self.ids.get(name)
        if name.endswith("handlers") and "tracking_uri" in self.ids and isinstance(content, list):
            content = content[:-1]  # --tracking has appended a handler to each list
        return name in self.ids and (name not in self.defaults or content != self.defaults[name])

    @cached_property
    def unused_keys(self) -> set[str]:
        """The keys whose only reader is a part that has been replaced."""
        return self._keys_read(self.defaults) - self._keys_read(self.ids) - _READ_BY_TASKS

    def _keys_read(self, ids: dict[str, Any]) -> set[str]:
        return {key for name in used_by(ids, [self.engine]) for key in keys_read_by(ids[name])}


def split_ids(config: dict[str, Any]) -> dict[str, Any]:
    """The top-level entries, with each entry of `train` and `validate` as an id of its own."""
    ids: dict[str, Any] = {}
    for name, value in config.items():
        if name in _SECTIONS and isinstance(value, dict) and "_target_" not in value:
            ids |= {f"{name}#{inner}": content for inner, content in value.items()}
        elif name != ConfigParser.meta_key:
            ids[name] = value
    return ids


def used_by(ids: dict[str, Any], roots: Iterable[str], skip: Collection[str] = ()) -> set[str]:
    """`roots` and all that they refer to, directly or not, except through the ids in `skip`."""
    found: set[str] = set()
    waiting = [name for name in roots if name in ids]
    while waiting:
        name = waiting.pop()
        if name in found or name in skip:
            continue
        found.add(name)
        for reference in ReferenceResolver.find_refs_in_config(ids[name], id=ReferenceResolver.normalize_id(name)):
            path = "#".join(ReferenceResolver.split_id(reference))
            waiting += [other for other in ids if f"{path}#".startswith(f"{other}#") or other.startswith(f"{path}#")]
    return found


def subtrees(content: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """`content` and everything inside it, each with its id."""
    yield path, content
    if isinstance(content, list):
        content = dict(enumerate(content))
    if isinstance(content, dict):
        for name, inner in content.items():
            yield from subtrees(inner, f"{path}#{name}")


def components(content: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The `subtrees` that have a `_target_`."""
    return ((name, part) for name, part in subtrees(content, path) if isinstance(part, dict) and "_target_" in part)


def keys_read_by(content: Any) -> set[str]:
    """The keys that one id reads itself: as `@key`, as an attribute of `settings` or `plan`, or through its target."""
    keys = set(ReferenceResolver.find_refs_in_config(content, id="part"))
    attributes: dict[str, tuple[str, ...]] = {name: (name,) for name in KEYS} | _KEYS_OF_PROPERTY
    for text in (leaf for _, leaf in subtrees(content) if isinstance(leaf, str)):
        keys.update(KEYS_OF_TARGET.get(text, ()))
        for attribute, names in attributes.items():
            if f"@settings.{attribute}" in text or f"@plan.{attribute}" in text:
                keys.update(names)
    return keys & KEYS.keys()


@cache
def default_ids(files: tuple[str, ...]) -> dict[str, Any]:
    """The ids of the bundle's own config files, as MONAI has them after parsing."""
    parser = ConfigParser(ConfigParser.load_config_files([BUNDLE / "configs" / name for name in files]))
    parser.resolve_macro_and_relative_ids()
    return split_ids(parser.get())
