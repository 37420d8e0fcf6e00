"""A second device for a machine that has none. Its tensors say that they are on "meta", and hold real values.

As on a GPU, an operation on tensors of both devices raises, and so does `numpy()`. Everything that would make the host
wait for a GPU is recorded.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, *_):
        raise RuntimeError(f"{operation} on the simulated device, outside simulated_device()")

    def __deepcopy__(self, _memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()


class _Operations(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.waits, self.launches = [], launches

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), operation.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        from_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        to_device = kwargs["device"] == DEVICE if kwargs.get("device") else from_device
        if not from_device and not to_device:
            return operation(*args, **kwargs)

        mixed = from_device and any(tensor.is_cpu and tensor.ndim for tensor in tensors)
        if name == "_to_copy":
            waits = from_device != to_device and not (to_device and kwargs.get("non_blocking"))
        elif name in _INDEXING and isinstance(args[0], DeviceTensor):
            waits = mixed or any(index is not None and index.dtype == torch.bool for index in args[1])
        elif mixed and name != "copy_":
            raise RuntimeError(f"{operation} got tensors on two devices")
        else:
            waits = mixed or not _NEED_VALUES.isdisjoint(operation.tags)
        self.waits += [name] * waits
        self.launches += [name] * (not operation.is_view)

        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        plain_args, plain_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.on_host, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        if name.endswith("_") and result is plain_args[0]:
            return args[0]
        return tree_map_only(torch.Tensor, DeviceTensor, result) if to_device else result


class _Constructors(TorchFunctionMode):
    """These copy their data without an operation that `_Operations` would see."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        return function(*args, **kwargs)


@contextmanager
def simulated_device(launches=None):
    """Yields the list of the operations that have waited for the device. `launches` gets all that ran on it."""
    with _Constructors(), _Operations([] if launches is None else launches) as operations:
        yield operations.waits
