"""Weights files: a flat state dict, the recipe as UTF-8 JSON in a byte tensor, and any second stage's entries."""

import hashlib
import io
import logging
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from lungdet.detector.architectures import ARCHITECTURES
from lungdet.detector.network import DetectionNetwork, RetinaNet, pop_entries
from lungdet.detector.recipe import RECIPE_KEY, Recipe
from lungdet.errors import LungdetError
from lungdet.files import write_bytes

log = logging.getLogger(__name__)

ZOO_REPOSITORY, ZOO_FILE = "MONAI/lung_nodule_ct_detection", "models/model.pt"
ZOO_MD5 = "b2e732a7c2786e2f8398fa45293b1e73"  # as the model zoo publishes it
_LOGITS = "classification_head.cls_logits.bias"
_SAME_OVERLAY = "Give the overlay that they were trained with: add it to --config_file, or name it with --preset."


@dataclass(frozen=True, eq=False)
class Weights:
    """A weights file that has been read and checked."""

    path: Path
    state: dict[str, Any]
    recipe: Recipe | None  # None for a bare state dict that fits no built-in architecture
    second_stage: dict[str, Any] | None = field(default_factory=dict)  # its entries; None if it is not to be used
    second_stage_path: Path | None = None  # if they come from another file

    def require_built_in(self) -> Recipe:
        """The recipe. Raises unless it is that of a built-in network."""
        if self.recipe is None:
            raise LungdetError(
                f"{self.path} fits no built-in network ({', '.join(ARCHITECTURES)}). Give weights that lungdet or the "
                f"model zoo's lung_nodule_ct_detection wrote. Are they of a custom network? {_SAME_OVERLAY}"
            )
        if self.recipe.custom_network:
            raise LungdetError(
                f"{self.path} holds the weights of a custom network ({self.recipe.custom_network}). {_SAME_OVERLAY}"
            )
        return self.recipe


def with_recipe(state: Mapping[str, Tensor], recipe: Recipe) -> dict[str, Tensor]:
    """The content of a weights file: a copy of `state` on the CPU, and the recipe."""
    copies = {name: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, value in state.items()}
    copies[RECIPE_KEY] = torch.frombuffer(bytearray(recipe.to_json().encode()), dtype=torch.uint8)
    return copies


def serialized(content: Any) -> bytes:
    """What torch.save would write, in a form that loads anywhere with `weights_only`."""
    buffer = io.BytesIO()
    content = tree_map_only(Tensor, Tensor.cpu, content)  # so that it loads without a GPU
    # One NumPy scalar would make the whole file unreadable with weights_only.
    torch.save(tree_map_only(np.generic, np.generic.item, content), buffer)
    return buffer.getvalue()


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """Write through memory, because torch.save turns a full disk into an error that names neither disk nor file."""
    write_bytes(path, serialized(content))


def load_tensors(path: Path) -> dict[str, Any]:
    """Load tensors and plain values only, so that a file can never import or run anything."""
    try:
        if not path.is_file():
            raise LungdetError(f"{path} does not exist. Train first, or name a weights file with --weights.")
        data = path.read_bytes()
    except OSError as error:
        raise LungdetError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    _verify_checksums(path, data)
    try:
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        raise LungdetError(
            f"{path} is not a PyTorch file of plain tensors, or is truncated ({type(error).__name__}). "
            "Copy it again, or save the network's state_dict() with torch.save."
        ) from error
    if not isinstance(content, dict):
        raise LungdetError(f"{path} holds a {type(content).__name__}. Save the network's state_dict() instead.")
    return content


def _verify_checksums(path: Path, data: bytes) -> None:
    """torch.load does not, and a zeroed stretch of weights finds nothing in any scan."""
    if not data.startswith(b"PK"):
        return  # torch's old format has none
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # torch can be told to write no checksums.
            damaged = archive.testzip() if any(entry.CRC for entry in archive.infolist()) else None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError) as error:
        raise LungdetError(f"{path} is damaged or truncated ({error}). Copy it again, or use a backup.") from error
    if damaged:
        raise LungdetError(f"{path} is damaged: the checksum of {damaged} is wrong. Copy it again, or use a backup.")


def read_weights(path: Path) -> Weights:
    """A file of ours, of the model zoo, or of a stock saver such as MONAI's CheckpointSaver."""
    state = _network_state(path, load_tensors(path))
    recipe = stored_recipe(path, state)
    state = {str(name).removeprefix("module.").removeprefix("_orig_mod."): value for name, value in state.items()}
    state.pop(RECIPE_KEY, None)
    if recipe is not None and recipe.architecture not in ARCHITECTURES:
        raise LungdetError(f"{path} holds a '{recipe.architecture}' network, which this lungdet lacks. Upgrade it.")
    second_stage = pop_entries(state)
    return Weights(path, state, recipe or _guess_recipe(state), second_stage)


def _network_state(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """A stock saver puts the network's state dict inside another dict."""
    with_recipes = [value for value in content.values() if isinstance(value, dict) and stored_recipe(path, value)]
    named = [content.get(name) for name in ("model", "network", "net", "state_dict")]
    return next((value for value in with_recipes + named if isinstance(value, dict)), content)


def load_weights(network: DetectionNetwork, weights: Weights) -> None:
    """Load every entry, or raise. With another number of classes or anchors, the last layers stay as they are."""
    own = network.recipe
    stored = weights.recipe if own.custom_network else weights.require_built_in()
    expected = network.state_dict()
    state = _renamed_to_fit(weights.state, expected)
    for what, layer, rows in _resized_layers(stored, own):
        log.info("The number of %s changes, so the last %s layer starts from random weights.", what, layer)
        for name, fresh in expected.items():
            if name in state and (*state[name].shape[:1], *fresh.shape[:1]) == rows:
                state[name] = fresh

    misfits = _misfits(expected, state)
    if stored and stored.strides != own.strides:
        misfits.append(f"its strides are {stored.strides}, not {own.strides}")
    if stored and (missing := set(stored.layer_types) - set(own.layer_types)):
        misfits.append(f"it was trained with {', '.join(sorted(missing))} layers, which this network lacks")
    if misfits:
        remedy = _SAME_OVERLAY if own.custom_network else "Give weights that lungdet or the model zoo's bundle wrote."
        raise LungdetError(
            f"{weights.path} does not fit the {own.custom_network or own.architecture} network: {misfits[0]} "
            f"({len(misfits)} differences). {remedy}"
        )
    network.load_state_dict(state)


def _resized_layers(stored: Recipe | None, own: Recipe) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """What changes, in which head, and the rows of its last layer before and after."""
    if stored is None:
        return
    before, after = len(stored.anchors[0]), len(own.anchors[0])
    other_anchors = before != after and own.origin("anchors") == "given"
    if other_anchors or len(stored.classes) != len(own.classes):
        what = "anchors" if other_anchors else "classes"
        yield what, "classification", (len(stored.classes) * before, len(own.classes) * after)
    if other_anchors:
        yield "anchors", "box", (6 * before, 6 * after)


def load_network(path: Path) -> RetinaNet:
    """The built-in detector in a weights file, without its second stage."""
    weights = read_weights(path)
    network = RetinaNet(weights.require_built_in())
    load_weights(network, weights)
    return network


def file_sha256(path: Path) -> str:
    """The digest in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def download_zoo_weights() -> Path:
    """The model zoo's published weights, from the Hugging Face cache or else the hub."""
    from huggingface_hub import hf_hub_download

    try:
        path = Path(hf_hub_download(ZOO_REPOSITORY, ZOO_FILE))
    except Exception as error:
        raise LungdetError(
            f"The model zoo's weights could not be downloaded ({type(error).__name__}). Fetch {ZOO_FILE} from "
            f"https://huggingface.co/{ZOO_REPOSITORY} on another machine, and give it with --weights FILE."
        ) from error
    if (md5 := hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()) != ZOO_MD5:
        log.warning(
            "%s has the md5 %s, but the model zoo publishes %s. The download is damaged, or the zoo has new weights, "
            "which may need --anchor_offset True. Delete the file to download it again.",
            *(path, md5, ZOO_MD5),
        )
    return path


def stored_recipe(path: Path, state: dict[str, Any]) -> Recipe | None:
    """The recipe in a state dict or its metadata, or None. `path` is for messages."""
    for name in (RECIPE_KEY, f"module.{RECIPE_KEY}"):
        if (entry := state.get(name)) is not None:
            is_bytes = isinstance(entry, Tensor) and entry.dtype == torch.uint8
            return Recipe.from_json(entry.numpy().tobytes() if is_bytes else b"", path)
    for metadata in getattr(state, "_metadata", {}).values():
        if RECIPE_KEY in metadata:
            return Recipe.from_json(metadata[RECIPE_KEY], path)
    return None


def _guess_recipe(state: dict[str, Any]) -> Recipe | None:
    """For a bare state dict, such as the zoo's: the recipe of the architecture that has most of these entries."""
    for architecture in ARCHITECTURES.values():
        with torch.device("meta"):
            names = RetinaNet(architecture.recipe).state_dict().keys()
        if len(names ^ state.keys()) < len(names) / 10:
            recipe = architecture.recipe
            classes = len(state.get(_LOGITS, ())) // len(recipe.anchors[0])
            if classes > 1:
                return replace(recipe, classes=tuple(f"class {n}" for n in range(classes)))
            return recipe
    return None


def _renamed_to_fit(state: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """A wrapper around a network puts a prefix before every name."""
    first = next(iter(state), "")
    for prefix in (name.removesuffix(first) for name in expected if name.endswith(f".{first}")):
        if {prefix + name for name in state} == expected.keys():
            return {prefix + name: value for name, value in state.items()}
    return dict(state)


def _misfits(expected: Mapping[str, Tensor], given: Mapping[str, Any]) -> list[str]:
    misfits = [f"'{name}' is missing" for name in expected if name not in given]
    for name, value in given.items():
        if name not in expected:
            misfits.append(f"'{name}' is not one of its entries")
        elif not isinstance(value, Tensor) or value.shape != expected[name].shape:
            misfits.append(f"'{name}' should be a tensor of shape {tuple(expected[name].shape)}")
    return misfits


def widened_state(state: Mapping[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """A small network's `state` in an earlier format, for today's `network`, which then gives the same output."""
    own = network.state_dict()
    return {name: widened(value, own.get(name, value)) for name, value in state.items()}


def widened(stored: Tensor, like: Tensor) -> Tensor:
    """`stored` with zeros for the channels that `like` has more. If it does not fit into that, it is unchanged."""
    if stored.ndim != like.ndim or stored.shape[2:] != like.shape[2:] or not stored.ndim:
        return stored
    missing = [max(wanted - side, 0) for side, wanted in zip(stored.shape, like.shape, strict=True)]
    return pad(stored, [count for extra in reversed(missing) for count in (0, extra)])
