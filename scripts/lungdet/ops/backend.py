"""The choice between an op's kernel and its torch path."""

import functools
import warnings

import torch
from torch import Tensor


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda and kernels_work(tensor.device)


@functools.cache
def kernels_work(device: torch.device) -> bool:
    """Try one launch: only that shows whether Triton, a C compiler and the driver are all in place."""
    try:
        from lungdet.ops.kernels.overlap import pairwise_iou

        boxes = torch.zeros(2, 6, dtype=torch.float32, device=device)
        pairwise_iou(boxes, boxes)
    except torch.OutOfMemoryError:
        raise  # says nothing about Triton, so it must not be remembered
    except Exception as error:
        warnings.warn(
            f"lungdet's GPU kernels cannot run on {device} ({type(error).__name__}: {error}). Box operations will use "
            "torch instead, which gives the same results more slowly. Install triton and a C compiler to use them.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
