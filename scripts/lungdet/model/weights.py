"""Weights files: a flat state dict with one more entry, the recipe as UTF-8 JSON in a byte tensor."""

import hashlib
import io
import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lungdet.errors import LungdetError
from lungdet.files import write_bytes
from lungdet.model.network import RECIPE_KEY, RetinaNet
from lungdet.model.recipe import RECIPES, Recipe

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ZOO_REPOSITORY, ZOO_FILE = "MONAI/lung_nodule_ct_detection", "models/model.pt"
_LOGITS = "classification_head.cls_logits.bias"


def with_recipe(state: dict[str, Tensor], recipe: Recipe) -> dict[str, Tensor]:
    """The content of a weights file: a copy of `state` on the CPU, and the recipe."""
    text = json.dumps({"format_version": FORMAT_VERSION, **asdict(recipe)})
    copies = {name: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, value in state.items()}
    return copies | {RECIPE_KEY: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch.save turns a full disk into an error that names neither disk nor file.
    buffer = io.BytesIO()
    # One NumPy scalar would make the whole file unreadable with weights_only.
    torch.save(tree_map_only(np.generic, np.generic.item, content), buffer)
    write_bytes(path, buffer.getvalue())


def load_tensors(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise LungdetError(f"{path} does not exist. Train first, or name a weights file with --weights.")
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        raise LungdetError(
            f"{path} is not a PyTorch file of plain tensors, or is cut short ({type(error).__name__}). "
            "Copy it again, or save the network's state_dict() with torch.save."
        ) from error


def load_network(path: Path, *, anchor_offset: bool | None = None) -> RetinaNet:
    """The network in a weights file of ours or of the model zoo: all of it, or an error."""
    state = load_tensors(path)
    if isinstance(state.get("model"), dict):  # as MONAI's CheckpointSaver writes several objects
        state = state["model"]
    state = {str(name).removeprefix("module."): value for name, value in state.items()}
    recipe = stored_recipe(path, state.pop(RECIPE_KEY)) if RECIPE_KEY in state else _zoo_recipe(state)
    if anchor_offset is not None:
        recipe = replace(recipe, anchor_offset=anchor_offset)
    network = RetinaNet(recipe)
    if misfits := _misfits(network.state_dict(), state):
        raise LungdetError(
            f"{path} does not fit the {recipe.architecture} network: {misfits[0]} ({len(misfits)} entries differ). "
            "Give weights that lungdet or the model zoo's lung_nodule_ct_detection wrote."
        )
    network.load_state_dict(state)
    return network


def file_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def download_zoo_weights() -> Path:
    """The model zoo's published weights, from the Hugging Face cache or else the hub."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(ZOO_REPOSITORY, ZOO_FILE))
    except Exception as error:
        raise LungdetError(
            f"The model zoo's weights could not be downloaded ({type(error).__name__}). Fetch {ZOO_FILE} from "
            f"https://huggingface.co/{ZOO_REPOSITORY} on another machine, and give it with --weights FILE."
        ) from error


def stored_recipe(path: Path, entry: Tensor) -> Recipe:
    try:
        fields = json.loads(entry.numpy().tobytes())
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise LungdetError(f"{path} has weights format {version}, which is newer than this lungdet. Upgrade it.")
        return Recipe(**{name: _as_tuples(value) for name, value in fields.items()})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LungdetError(f"The recipe in {path} is damaged ({error}). Copy the file again.") from error


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _zoo_recipe(state: dict[str, Any]) -> Recipe:
    recipe = RECIPES["resnet50"]
    classes = len(state[_LOGITS]) // len(recipe.anchors[0]) if _LOGITS in state else 1
    return replace(recipe, classes=tuple(f"class {n}" for n in range(classes))) if classes > 1 else recipe


def _misfits(expected: dict[str, Tensor], given: dict[str, Any]) -> list[str]:
    misfits = [f"'{name}' is missing" for name in expected if name not in given]
    for name, value in given.items():
        if name not in expected:
            misfits.append(f"'{name}' is not one of its entries")
        elif not isinstance(value, Tensor) or value.shape != expected[name].shape:
            misfits.append(f"'{name}' should be a tensor of shape {tuple(expected[name].shape)}")
    return misfits
