"""3 x 3 x 3 convolutions by Winograd's minimal filtering, F(2, 3) along each axis, for bf16 inference on a CPU.

It needs 64 multiplications for every 216 of the direct way. At 256 channels it measured about 1.5 times as fast in
bf16, with a rounding error of 0.8% for 0.3%, and no faster in fp32.
"""

import itertools
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

_FILTER = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_MIN_CHANNELS = 128  # with fewer, the additions cost more than is saved
_BLOCK = 24  # cells a side that are worked on at a time, to stay in the processor's cache


class WinogradConv(nn.Module):
    """Replaces a convolution of stride 1 and padding 1."""

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        self.direct = conv
        filters = torch.einsum("ax,by,cz,oixyz->abcio", _FILTER, _FILTER, _FILTER, conv.weight)
        self.filters = filters.bfloat16().contiguous()
        self.bias = (torch.zeros(conv.out_channels) if conv.bias is None else conv.bias).bfloat16()

    def forward(self, images: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") != torch.bfloat16:
            return self.direct(images)
        cells = images.movedim(1, -1).bfloat16()
        result = cells.new_empty(*cells.shape[:-1], len(self.bias))

        @cache  # fresh memory for every block would spend more time in page faults than in arithmetic
        def scratch(_slot: int, *shape: int) -> Tensor:
            return cells.new_empty(shape)

        for corner in itertools.product(*(range(0, side, _BLOCK) for side in cells.shape[1:-1])):
            target = result[(slice(None), *(slice(low, low + _BLOCK) for low in corner))]
            source = cells[(slice(None), *(slice(max(low - 1, 0), low + _BLOCK + 1) for low in corner))]
            x, y, z = target.shape[1:-1]
            even = [side + side % 2 for side in (x, y, z)]
            block = scratch(-1, len(cells), *(side + 2 for side in even), cells.shape[-1])
            if source.shape != block.shape:  # at an edge
                i, j, k = (
                    slice(int(low == 0), (low == 0) + n) for low, n in zip(corner, source.shape[1:-1], strict=True)
                )
                block.zero_()[:, i, j, k] = source
                source = block
            filtered = _filter(source, self.filters, scratch(-2, len(cells), *even, len(self.bias)), scratch)
            torch.add(filtered[:, :x, :y, :z], self.bias, out=target)
        return result.movedim(-1, 1)


def _filter(cells: Tensor, filters: Tensor, out: Tensor, scratch: Callable[..., Tensor], axis: int = 1) -> Tensor:
    """(B, X + 2, Y + 2, Z + 2, inputs) to (B, X, Y, Z, outputs), taking one axis at each depth of the recursion."""
    if filters.ndim == 2:
        return torch.matmul(cells, filters, out=out)
    a, b, c, d = cells.unfold(axis, 4, 2).unbind(-1)
    even, odd = out.unflatten(axis, (-1, 2)).unbind(axis + 1)
    mixed, parts = scratch(5 * axis + 4, *a.shape), [scratch(5 * axis + n, *even.shape) for n in range(4)]
    for n, (left, sign, right) in enumerate(((a, -1, c), (b, 1, c), (c, -1, b), (b, -1, d))):
        _filter(torch.add(left, right, alpha=sign, out=mixed), filters[n], parts[n], scratch, axis + 1)
    first, second, third, fourth = parts
    torch.add(first.add_(second), third, out=even)
    torch.sub(second.sub_(third), fourth, out=odd)
    return out


def _is_plain(conv: nn.Conv3d) -> bool:
    shape = (conv.kernel_size, conv.stride, conv.padding, conv.dilation)
    return shape == ((3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1)) and conv.groups == 1 and conv.padding_mode == "zeros"


def use_winograd(network: nn.Module) -> None:
    """Replace the convolutions that it speeds up, in a frozen network."""
    for parent in list(network.modules()):
        for name, conv in list(parent.named_children()):
            if (
                type(conv) is nn.Conv3d
                and _is_plain(conv)
                and min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
            ):
                setattr(parent, name, WinogradConv(conv))
