"""Chooses between an op's Triton kernel and its torch implementation."""

import functools
import warnings

import torch
from torch import Tensor

from lungdet.devices import is_out_of_memory


def uses_kernels(tensor: Tensor) -> bool:
    """True on a GPU where Triton works."""
    return tensor.is_cuda and kernels_work(tensor.device)


@functools.cache
def kernels_work(device: torch.device) -> bool:
    """Launch one kernel, which is the only reliable test that Triton, a C compiler and the driver all work."""
    try:
        from lungdet.ops.kernels.overlap import pairwise_iou

        boxes = torch.zeros(2, 6, dtype=torch.float32, device=device)
        pairwise_iou(boxes, boxes)
    except Exception as error:
        if is_out_of_memory(error):
            raise  # not a fault of Triton, so the result must not be cached
        warnings.warn(
            f"lungdet's GPU kernels cannot run on {device} ({type(error).__name__}: {error}). Box operations will use "
            "torch instead, which gives the same results more slowly. Install triton and a C compiler to use them.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
