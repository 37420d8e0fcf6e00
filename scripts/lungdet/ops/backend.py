"""Chooses between an op's Triton kernel and its torch implementation."""

import functools
import warnings

import torch
from torch import Tensor


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda and kernels_work(tensor.device)


@functools.cache
def kernels_work(device: torch.device) -> bool:
    """Launch one kernel, which is the only reliable test that Triton, a C compiler and the driver all work."""
    try:
        from lungdet.ops.kernels.overlap import pairwise_iou

        boxes = torch.zeros(2, 6, dtype=torch.float32, device=device)
        pairwise_iou(boxes, boxes)
    except torch.OutOfMemoryError:
        raise  # not a fault of Triton, so the result must not be cached
    except Exception as error:
        warnings.warn(
            f"lungdet's GPU kernels cannot run on {device} ({type(error).__name__}: {error}). Box operations will use "
            "torch instead, which gives the same results more slowly. Install triton and a C compiler to use them.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
