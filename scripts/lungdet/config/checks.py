"""Refusing the ids, arguments and keys of a config that would have no effect."""

import inspect
from pydoc import ErrorDuringImport, locate
from typing import Any

from monai.bundle import ComponentLocator, ConfigComponent

from lungdet.config.ids import KEYS_OF_TARGET, ConfigIds, components, subtrees, used_by
from lungdet.errors import LungdetError, suggest
from lungdet.parts import PARTS
from lungdet.settings import KEYS, PART_IDS, TRACKING_IDS, Settings, not_a_key

_MONAI = ComponentLocator()  # finds the classes that a config names without their module
_READ_BY_MONAI = ("imports", "initialize", "run", "finalize", "_desc_", *TRACKING_IDS)
_FOR_MONAI_LABEL = ("detector", "detector_ops")
# Presets and hosts set these beside overlays that replace their part, so an unused one is only a warning.
_MINOR_KEYS = {"val_interval", "mining_interval", "checkpoint_minutes", "skip_patience", "min_loss_scale"}
_MINOR_KEYS |= {"max_rollbacks", "rollback_factor", "crop_to_lungs"}.union(*KEYS_OF_TARGET.values())


def check_ids(config: ConfigIds, given_keys: list[str]) -> None:
    """Refuse every id that would have no effect, and every argument that its part does not take."""
    roots = ["settings", config.engine, *_READ_BY_MONAI, *given_keys]
    if config.ids.get("folds") and config.task == "train":
        roots.append("validate#evaluator")
    used = used_by(config.ids, roots)
    for name in config.ids:
        if name not in used and name not in KEYS:
            _refuse_if_overridden(config, name)
    for name in sorted(used):
        for path, component in components(config.ids[name], name):
            _check_component(path, component)


def check_given_keys(config: ConfigIds, settings: Settings, given_keys: list[str]) -> list[str]:
    """Refuse a key that would have no effect, or return a warning about it."""
    warnings = []
    for name in given_keys:
        value = getattr(settings, name)
        if name in config.unused_keys and value and value != KEYS[name].default:
            message = f"{name} would have no effect, as the part that reads it was replaced."
            if name not in _MINOR_KEYS:
                raise LungdetError(f'{message} Refer to it as "@{name}" in your part, or leave it out.')
            warnings.append(message)
    if config.task == "train" and config.overrides("preprocessing"):
        warnings.append(
            "preprocessing applies to whole scans, in validation and mining, and not to the training patches. "
            "To train on the same intensities, add its transforms to train#random_transforms too."
        )
    return warnings


def locate_target(path: str, component: dict[str, Any]) -> Any:
    """What `_target_` names; None if that is only known once the config is resolved."""
    target = component["_target_"]
    if not isinstance(target, str) or target.startswith(("$", "@")) or component.get("_disabled_"):
        return None
    try:
        found = locate(target if "." in target else ConfigComponent(component, locator=_MONAI).resolve_module_name())
    except ErrorDuringImport as error:
        raise LungdetError(f"{path}: {target} could not be imported ({error}). Fix that module.") from None
    if found is None:
        raise LungdetError(
            f"{path}: there is no {target}.{suggest(target, [f'lungdet.{name}' for name in PARTS])} "
            "A module of your own must be in the working folder or on PYTHONPATH."
        )
    return found


def _refuse_if_overridden(config: ConfigIds, name: str) -> None:
    if name not in PART_IDS:
        if not _may_be_macro(config, name):
            raise not_a_key(name)
    elif name in _FOR_MONAI_LABEL and (config.overrides(name) or (name == "detector_ops" and config.ids[name])):
        raise LungdetError(
            f"{name} is read only by MONAI Label, so it would have no effect on {config.task}. "
            "Override network_def, inferer or postprocessing instead, or use the keys."
        )
    elif config.overrides(name):
        by_default = name in used_by(config.defaults, [config.engine])
        reason = "another override has replaced the part that reads it" if by_default else "it is not used there"
        raise LungdetError(f"{name} would have no effect on {config.task}: {reason}. Leave it out.")


def _may_be_macro(config: ConfigIds, name: str) -> bool:
    """MONAI has already replaced each %name by a copy of its value, so only that copy shows its use."""
    content = config.ids[name]
    if not content or suggest(name, KEYS):
        return False
    others = [other for other in config.ids if other != name and other not in KEYS and config.overrides(other)]
    for other in others:
        for path, part in subtrees(config.ids[other]):
            is_copy = type(part) is type(content) and part == content
            if is_copy and (path, part) not in subtrees(config.defaults.get(other)):
                return True
    return False


def _check_component(path: str, component: dict[str, Any]) -> None:
    target = locate_target(path, component)
    class_name = getattr(target, "__name__", "")
    if class_name.startswith("AnchorGenerator"):
        raise LungdetError(
            f"{path} would have no effect: the anchors come from the weights, or from the key anchors. "
            "Leave it out, and give num_anchors as a number."
        )
    if class_name == "EarlyStopHandler" and component.get("trainer") == "@train::trainer":
        raise LungdetError(
            f"{path}: the trainer cannot be built before its handlers. Leave out trainer: it is set later."
        )
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # not callable, or built in C
        return
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in component.keys() - parameters.keys() - ConfigComponent.non_arg_keys - {"_debug_"}:
        raise LungdetError(
            f"{path}: {component['_target_']} has no argument '{name}'.{suggest(name, parameters)} "
            f"It takes {', '.join(parameters) or 'none'}."
        )
