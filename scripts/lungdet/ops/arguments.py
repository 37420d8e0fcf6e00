"""Argument checks that all ops share."""

import torch
from torch import Tensor

from lungdet.errors import LungdetError


class ArgumentError(LungdetError, ValueError):
    """An op was given a tensor of the wrong shape or device, or a setting out of range."""


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """Raise unless `tensor` has `shape`. A string in `shape` allows any length."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, not {type(tensor).__name__}. Convert it with torch.as_tensor.")
    if tensor.ndim != len(shape) or any(
        isinstance(wanted, int) and wanted != length for wanted, length in zip(shape, tensor.shape, strict=True)
    ):
        expected = str(shape).replace("'", "")
        raise ArgumentError(f"{name} must have shape {expected}, not {tuple(tensor.shape)}.")


def check_range(name: str, value: float, low: float, high: float = torch.inf) -> None:
    """Raise unless `low <= value <= high`, which NaN never is."""
    if not low <= value <= high:
        allowed = f"at least {low}" if high == torch.inf else f"between {low} and {high}"
        raise ArgumentError(f"{name} must be {allowed}, not {value}.")


def check_same_device(**tensors: Tensor) -> None:
    """The error names each tensor by its keyword."""
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise ArgumentError(f"Found {places}. Move them to one device.")


def widen(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Cast both to float32, or to float64 if either is. No op calls a function that autocast would downcast."""
    dtype = torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32
    return a.to(dtype), b.to(dtype)
