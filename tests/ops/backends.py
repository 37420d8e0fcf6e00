"""Three ways to run an op. Each takes and returns CPU tensors, so one test covers all three."""

import multiprocessing
import os
import pickle
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lungdet.ops import backend, giou_loss

REPEATS = 100


def on_torch(op, *args, **kwargs):
    return op(*args, **kwargs)


class Interpreter:
    """Runs the kernels in Triton's interpreter, which needs its own process: it is chosen as Triton is imported."""

    def __init__(self):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start_interpreter)

    def __call__(self, op, *args, **kwargs):
        # Plain pickles, since multiprocessing would move every tensor into shared memory.
        return pickle.loads(self.pool.submit(_call, pickle.dumps((op, args, kwargs))).result())


def _start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.filterwarnings("ignore", category=RuntimeWarning)  # NumPy's, about the NaNs that tests put in
    torch.use_deterministic_algorithms(True)  # fills every new empty tensor with NaN or the largest integer
    backend.uses_kernels = lambda tensor: True


def _call(request):
    op, args, kwargs = pickle.loads(request)
    return pickle.dumps(op(*args, **kwargs))


def on_cuda(op, *args, **kwargs):
    """Runs the kernels, never the fallback, and requires the same output every time."""
    args, kwargs = tree_map_only(torch.Tensor, _to_cuda, (args, kwargs))
    assert backend.kernels_work(torch.device("cuda", torch.cuda.current_device())), "the kernels cannot run here"
    torch.use_deterministic_algorithms(True)
    try:
        first = op(*args, **kwargs)
    finally:
        torch.use_deterministic_algorithms(False)
    for _ in range(REPEATS - 1):
        for a, b in zip(tree_leaves(first), tree_leaves(op(*args, **kwargs)), strict=True):
            assert ((a == b) | (a.isnan() & b.isnan())).all()
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, first)


def _to_cuda(tensor):
    """Unlike .cuda(), keeps the gaps of a sliced view."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda").copy_(tensor)


# These functions are passed to a back end as its op, so they must be importable in the interpreter's process.


def giou_with_gradients(predicted, target, weights):
    pair = predicted.detach().requires_grad_(), target.detach().requires_grad_()
    loss = giou_loss(*pair)
    return loss.detach(), *torch.autograd.grad(loss, pair, weights.to(loss.dtype))


def under_autocast(dtype, op, *args, **kwargs):
    with torch.autocast(args[0].device.type, dtype):
        return op(*args, **kwargs)


def launches_of(op, *args, **kwargs):
    """The module, name, arguments and options of each kernel that an op launches."""
    from triton.runtime.interpreter import InterpretedFunction

    with mock.patch.object(InterpretedFunction, "run", autospec=True, side_effect=InterpretedFunction.run) as spy:
        op(*args, **kwargs)
    return [(c.args[0].fn.__module__, c.args[0].fn.__name__, c.args[1:], dict(c.kwargs)) for c in spy.call_args_list]
