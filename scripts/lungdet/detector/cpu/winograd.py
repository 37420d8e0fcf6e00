"""3 x 3 x 3 convolutions of stride 1 and padding 1 by Winograd's minimal filtering, on channels-last tensors.

F(m, 3) makes m outputs along an axis with m + 2 multiplications, not 3m. Rounding errors grow with m and with the
number of axes, so bf16 gets F(2, 3), and fp32 gets F(6, 3). See Lavin and Gray, arXiv:1509.09308.
"""

import itertools
import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

_F2_FILTER = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_F2_BLOCK = 24  # cells a side that are worked on at a time, to stay in the processor's cache
_F2_VALUES = 250_000  # in the planes that are convolved as one batch
_F6_CELLS = 12_000  # in the planes that are stacked; with fewer, the many small calls cost up to a quarter more


def _vandermonde(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at seven points and at infinity."""
    points = torch.tensor([1, -1, 2, -2, 0.5, -0.5, 0], dtype=torch.float64)
    return torch.cat([torch.linalg.vander(points, N=terms), torch.eye(terms)[-1:]])


_F6_INPUT, _F6_FILTER, _F6_OUTPUT = (
    matrix.float().contiguous() for matrix in (_vandermonde(8).inverse().T, _vandermonde(3), _vandermonde(6).T)
)


class Fp32Convolution:
    """F(6, 3) along X and optionally Y. The rest is direct. It keeps its buffers, so it serves one thread."""

    def __init__(self, weight: Tensor, bias: Tensor, *, along_y: bool) -> None:
        outputs, inputs = weight.shape[:2]
        if along_y:
            taps = weight.permute(2, 3, 0, 4, 1).reshape(9, -1)
            filters = (torch.kron(_F6_FILTER, _F6_FILTER) @ taps).view(8, 8, outputs, 1, 3, inputs)
        else:
            filters = torch.einsum("ax,oixyz->aoyzi", _F6_FILTER, weight).contiguous()
        self.filters = filters.movedim(-1, -3)
        self.bias, self.along_y = bias, along_y
        self._scratch = _scratch(weight)

    def thickness(self, cells: Tensor) -> int:
        """How many planes of (X, Y, Z, inputs) `cells` are best worked on at a time."""
        if not self.along_y:
            return 6
        return 6 * math.ceil(_F6_CELLS / math.prod(cells.shape[1:3]))

    def __call__(self, cells: Tensor, start: int, stop: int, out: Tensor) -> Tensor:
        """From (X, Y, Z, inputs) `cells`, write the planes `start:stop` to `out`."""
        step = self.thickness(cells)
        for low in range(start, stop, step):
            self._slab(cells, low, out[low - start :][:step])
        return out

    def _slab(self, cells: Tensor, start: int, out: Tensor) -> None:
        _, height, depth, inputs = cells.shape
        outputs = len(self.bias)
        lows = range(0, len(out), 6)
        # The planes of all tiles along X lie below each other, with a row of zeros between them as their padding.
        rows = 6 * math.ceil(len(lows) * (height + 1) / 6)
        buffer = self._scratch(0, 8, (rows + 2) * depth * max(inputs, outputs))
        mixed = buffer[:, : (rows + 2) * depth * inputs].unflatten(1, (rows + 2, depth, inputs))
        products = buffer[:, : rows * depth * outputs].unflatten(1, (rows, depth, outputs))  # in the place of `mixed`
        mixed[:, :: height + 1] = mixed[:, len(lows) * (height + 1) :] = 0
        places = [slice(number * (height + 1), number * (height + 1) + height) for number in range(len(lows))]
        for low, place in zip(lows, places, strict=True):
            source = cells[max(start + low - 1, 0) : start + low + 7]
            columns = _F6_INPUT.narrow(1, int(start + low == 0), len(source))  # without those that meet the padding
            torch.mm(columns, source.flatten(1), out=mixed[:, 1:][:, place].flatten(1))
        for point, (plane, filters, product) in enumerate(zip(mixed, self.filters, products, strict=True)):
            self._plane(plane, filters, None if point else self.bias, product)  # the point 1 counts once in each output
        for low, place in zip(lows, places, strict=True):
            target = out[low : low + 6]
            torch.mm(_F6_OUTPUT[: len(target)], products[:, place].flatten(1), out=target.flatten(1))

    def _plane(self, plane: Tensor, filters: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """(Y + 2, Z, inputs) to (Y, Z, outputs). `out` may overlap `plane`."""
        if not self.along_y:
            out.copy_(_direct(plane, filters, bias))
            return
        tiles = len(out) // 6
        mixed, products = self._scratch(1, 8, tiles, *plane.shape[1:]), self._scratch(2, 8, tiles, *out.shape[1:])
        torch.bmm(_F6_INPUT.expand(tiles, -1, -1), plane.flatten(1).unfold(0, 8, 6).mT, out=_by_tile(mixed))
        for point in range(8):
            products[point] = _direct(mixed[point], filters[point], None if point else bias)
        torch.bmm(_F6_OUTPUT.expand(tiles, -1, -1), _by_tile(products), out=out.view(tiles, 6, -1))


def convolve_fp32(cells: Tensor, weight: Tensor, bias: Tensor, *, along_y: bool) -> Tensor:
    """(B, X, Y, Z, inputs) to (B, X, Y, Z, outputs)."""
    convolve = Fp32Convolution(weight, bias, along_y=along_y)
    result = cells.new_empty(*cells.shape[:-1], len(bias))
    for source, target in zip(cells, result, strict=True):
        convolve(source, 0, len(source), target)
    return result


def _direct(plane: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """(Y, Z, inputs) to (Y or Y - 2, Z, outputs). Only Z is padded."""
    return conv2d(plane[None].movedim(-1, 1), filters, bias, padding=(0, 1))[0].movedim(0, -1)


def _by_tile(values: Tensor) -> Tensor:
    return values.flatten(2).transpose(0, 1)


def _scratch(like: Tensor) -> Callable[..., Tensor]:
    """Buffers by slot and shape. Fresh memory for every block would spend more time in page faults than in sums."""
    return cache(lambda _slot, *shape: like.new_empty(shape))


class NarrowBf16Convolution:
    """F(2, 3) along X. The rest is direct: with few channels, further axes cost more than they save."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.filters = torch.einsum("ax,oixyz->aoyzi", _F2_FILTER, weight).bfloat16().contiguous().movedim(-1, -3)
        self.bias = bias.bfloat16()

    def thickness(self, cells: Tensor) -> int:
        """How many planes of (X, Y, Z, inputs) `cells` are best worked on at a time."""
        return 2 * math.ceil(_F2_VALUES / math.prod(cells.shape[1:]))

    def __call__(self, cells: Tensor, start: int, stop: int, out: Tensor) -> Tensor:
        """From (X, Y, Z, inputs) `cells`, write the planes `start:stop` to `out`."""
        step = self.thickness(cells)
        for low in range(start, stop, step):
            even, odd = (out[low - start :][first:step:2] for first in (0, 1))
            source = padded_planes(cells, low - 1, low + 2 * len(even) + 1)
            a, b, c, d = (source[first::2][: len(even)] for first in range(4))
            plus, minus = self._planes(b + c, 1, self.bias), self._planes(c - b, 2)
            torch.add(plus, minus, out=even).add_(self._planes(a - c, 0))
            torch.sub(plus.sub_(minus)[: len(odd)], self._planes(b - d, 3)[: len(odd)], out=odd)
        return out

    def _planes(self, planes: Tensor, point: int, bias: Tensor | None = None) -> Tensor:
        return conv2d(planes.movedim(-1, 1), self.filters[point], bias, padding=1).movedim(1, -1)


def padded_planes(cells: Tensor, start: int, stop: int) -> Tensor:
    """The planes `start:stop`, with zeros for those past the ends."""
    before, after = max(-start, 0), max(stop - len(cells), 0)
    inside = cells[max(start, 0) : stop]
    return pad(inside, (0, 0, 0, 0, 0, 0, before, after)) if before or after else inside


def bf16_filters(weight: Tensor) -> Tensor:
    """A convolution's weight as (4, 4, 4, inputs, outputs) filters for `convolve_bf16`."""
    with torch.autocast("cpu", enabled=False):
        return torch.einsum("ax,by,cz,oixyz->abcio", *[_F2_FILTER] * 3, weight).bfloat16().contiguous()


def convolve_bf16(cells: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """(B, X, Y, Z, inputs) to (B, X, Y, Z, outputs), by F(2, 3) along each axis. `filters` is from `bf16_filters`."""
    cells, bias = cells.bfloat16(), bias.bfloat16()
    result = cells.new_empty(*cells.shape[:-1], len(bias))
    scratch = _scratch(cells)
    for corner in itertools.product(*(range(0, side, _F2_BLOCK) for side in cells.shape[1:-1])):
        target = result[(slice(None), *(slice(low, low + _F2_BLOCK) for low in corner))]
        source = cells[(slice(None), *(slice(max(low - 1, 0), low + _F2_BLOCK + 1) for low in corner))]
        x, y, z = target.shape[1:-1]
        even = [side + side % 2 for side in (x, y, z)]
        block = scratch(-1, len(cells), *(side + 2 for side in even), cells.shape[-1])
        if source.shape != block.shape:  # at an edge
            i, j, k = (slice(int(low == 0), (low == 0) + n) for low, n in zip(corner, source.shape[1:-1], strict=True))
            block.zero_()[:, i, j, k] = source
            source = block
        filtered = _f2_block(source, filters, scratch(-2, len(cells), *even, len(bias)), scratch)
        torch.add(filtered[:, :x, :y, :z], bias, out=target)
    return result


def _f2_block(cells: Tensor, filters: Tensor, out: Tensor, scratch: Callable[..., Tensor], axis: int = 1) -> Tensor:
    """(B, X + 2, Y + 2, Z + 2, inputs) to (B, X, Y, Z, outputs), taking one axis at each depth of the recursion."""
    if filters.ndim == 2:
        return torch.matmul(cells, filters, out=out)
    a, b, c, d = cells.unfold(axis, 4, 2).unbind(-1)
    even, odd = out.unflatten(axis, (-1, 2)).unbind(axis + 1)
    mixed = scratch(5 * axis + 4, *a.shape)
    parts = [scratch(5 * axis + n, *even.shape) for n in range(4)]
    for n, (left, sign, right) in enumerate(((a, -1, c), (b, 1, c), (c, -1, b), (b, -1, d))):
        _f2_block(torch.add(left, right, alpha=sign, out=mixed), filters[n], parts[n], scratch, axis + 1)
    first, second, third, fourth = parts
    torch.add(first.add_(second), third, out=even)
    torch.sub(second.sub_(third), fourth, out=odd)
    return out
