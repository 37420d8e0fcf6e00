import pytest
import torch

from lungdet.inference.winograd import WinogradConv, use_winograd


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 4), (24, 25, 26), (49, 5, 48)])
def test_whole_numbers_come_out_exactly_as_from_the_direct_convolution(shape):
    generator = torch.Generator().manual_seed(0)
    conv = torch.nn.Conv3d(2, 3, 3, padding=1).requires_grad_(False)
    for values in (conv.weight, conv.bias, images := torch.empty(2, 2, *shape)):
        values.random_(-1, 2, generator=generator)
    expected, fast = conv(images), WinogradConv(conv)
    fast.direct = None
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fast(images).float(), expected)


def test_only_wide_plain_convolutions_are_replaced_and_fp32_stays_direct():
    wide, narrow, strided = (torch.nn.Conv3d(128, n, 3, step, 1) for n, step in ((128, 1), (3, 1), (128, 2)))
    network, images = torch.nn.Sequential(wide, strided, narrow).requires_grad_(False), torch.rand(1, 128, 4, 4, 4)
    expected = network(images)
    use_winograd(network)
    assert [isinstance(layer, WinogradConv) for layer in network] == [True, False, False]
    assert torch.equal(network(images), expected)
