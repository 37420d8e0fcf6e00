"""3 x 3 x 3 convolutions of stride 1 and padding 1 by Winograd's minimal filtering, on channels-last tensors.

F(m, 3) makes m outputs along an axis with m + 2 multiplications, not 3m. Rounding errors grow with m and with the
number of axes, so bf16 gets F(2, 3), and fp32 gets F(6, 3). See Lavin and Gray, arXiv:1509.09308.
"""

import itertools
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

_F2_FILTER = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_F2_BLOCK = 24  # cells a side that are worked on at a time, to stay in the processor's cache


def _vandermonde(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at seven points and at infinity."""
    points = torch.tensor([1, -1, 2, -2, 0.5, -0.5, 0], dtype=torch.float64)
    return torch.cat([torch.linalg.vander(points, N=terms), torch.eye(terms)[-1:]])


_F6_INPUT, _F6_FILTER, _F6_OUTPUT = (
    matrix.float().contiguous() for matrix in (_vandermonde(8).inverse().T, _vandermonde(3), _vandermonde(6).T)
)


def convolve_fp32(cells: Tensor, weight: Tensor, bias: Tensor, *, along_y: bool) -> Tensor:
    """(B, X, Y, Z, inputs) to (B, X, Y, Z, outputs), by F(6, 3) along X and optionally Y. The rest is direct."""
    filters = torch.einsum("ax,oixyz->aoyzi", _F6_FILTER, weight)
    if along_y:
        filters = torch.einsum("by,aoyzi->abozi", _F6_FILTER, filters)
    filters, convolve_plane = filters.contiguous(), _f6_plane if along_y else _direct_plane
    result = cells.new_empty(*cells.shape[:-1], len(bias))
    mixed, products = cells.new_empty(8, *cells.shape[2:]), cells.new_empty(8, *result.shape[2:])
    for item, low in itertools.product(range(len(cells)), range(0, cells.shape[1], 6)):
        source, target = cells[item, max(low - 1, 0) : low + 7], result[item, low : low + 6]
        columns = _F6_INPUT.narrow(1, int(low == 0), len(source))  # without those that would meet the padding
        torch.mm(columns, source.flatten(1), out=mixed.flatten(1))
        for plane, plane_filters, product in zip(mixed, filters, products, strict=True):
            product.copy_(convolve_plane(plane, plane_filters))
        products[0] += bias  # the point 1 counts once in every output
        torch.mm(_F6_OUTPUT[: len(target)], products.flatten(1), out=target.flatten(1))
    return result


def _direct_plane(plane: Tensor, filters: Tensor) -> Tensor:
    """(Y, Z, inputs) to (Y, Z, outputs). `filters` is (outputs, 3 or 1, 3, inputs)."""
    padding = (filters.shape[1] // 2, 1)
    return conv2d(plane[None].movedim(-1, 1), filters.movedim(-1, 1), padding=padding)[0].movedim(0, -1)


def _f6_plane(plane: Tensor, filters: Tensor) -> Tensor:
    """The same by F(6, 3) along Y. `filters` is (8, outputs, 3, inputs)."""
    tiles = pad(plane, (0, 0, 0, 0, 1, 1 + -len(plane) % 6)).unfold(0, 8, 6)
    mixed = torch.tensordot(_F6_INPUT, tiles.movedim(-1, 0), 1)
    products = torch.stack(list(map(_direct_plane, mixed, filters.unsqueeze(2))), 1)
    rows = torch.bmm(_F6_OUTPUT.expand(len(products), -1, -1), products.flatten(2))
    return rows.view(-1, *products.shape[2:])[: len(plane)]


def bf16_filters(weight: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.einsum("ax,by,cz,oixyz->abcio", *[_F2_FILTER] * 3, weight).bfloat16().contiguous()


def convolve_bf16(cells: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """(B, X, Y, Z, inputs) to (B, X, Y, Z, outputs), by F(2, 3) along each axis. `filters` is from `bf16_filters`."""
    cells, bias = cells.bfloat16(), bias.bfloat16()
    result = cells.new_empty(*cells.shape[:-1], len(bias))

    @cache  # fresh memory for every block would spend more time in page faults than in arithmetic
    def scratch(_slot: int, *shape: int) -> Tensor:
        return cells.new_empty(shape)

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
    mixed, parts = scratch(5 * axis + 4, *a.shape), [scratch(5 * axis + n, *even.shape) for n in range(4)]
    for n, (left, sign, right) in enumerate(((a, -1, c), (b, 1, c), (c, -1, b), (b, -1, d))):
        _f2_block(torch.add(left, right, alpha=sign, out=mixed), filters[n], parts[n], scratch, axis + 1)
    first, second, third, fourth = parts
    torch.add(first.add_(second), third, out=even)
    torch.sub(second.sub_(third), fourth, out=odd)
    return out
