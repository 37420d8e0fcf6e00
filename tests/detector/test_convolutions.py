import pytest
import torch
from torch import nn

from lungdet.detector.backbones import ResNet50Features
from lungdet.detector.cpu import convolutions, winograd
from lungdet.detector.cpu.convolutions import FastBottleneck, FastConv, FastTower, use_fast_convolutions
from lungdet.detector.heads import zoo_tower

SHAPES = [(1, 1, 1), (2, 3, 4), (6, 12, 5), (7, 13, 2), (24, 25, 26), (49, 5, 48)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def layer(*arguments, **options):
    return nn.Conv3d(*arguments, **options).requires_grad_(False)


@pytest.mark.parametrize("shape", SHAPES)
def test_whole_numbers_in_bf16_come_out_exactly_as_from_the_direct_convolution(shape):
    conv = layer(2, 3, 3, padding=1)
    for values in (conv.weight, conv.bias, images := torch.empty(2, 2, *shape)):
        values.random_(-1, 2)
    cells = winograd.convolve_bf16(images.movedim(1, -1), winograd.bf16_filters(conv.weight), conv.bias)
    assert torch.equal(cells.movedim(-1, 1).float(), conv(images))


@pytest.mark.parametrize(("start", "stop"), [(0, 11), (0, 1), (3, 10), (4, 11), (1, 7)])
def test_any_planes_of_whole_numbers_in_narrow_bf16_come_out_exactly(monkeypatch, start, stop):
    monkeypatch.setattr(winograd, "_F2_VALUES", 40)  # four planes at a time
    conv = layer(2, 3, 3, padding=1)
    for values in (conv.weight, conv.bias, images := torch.empty(2, 11, 3, 5)):
        values.random_(-1, 2)
    out = torch.empty(stop - start, 3, 5, 3, dtype=torch.bfloat16)
    winograd.NarrowBf16Convolution(conv.weight, conv.bias)(images.movedim(0, -1).bfloat16(), start, stop, out)
    assert torch.equal(out.movedim(-1, 0).float(), conv(images)[:, start:stop])


@pytest.mark.parametrize("along_y", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_fp32_agrees_with_the_direct_convolution_in_float64(shape, along_y):
    conv, images = layer(5, 3, 3, padding=1), torch.randn(2, 5, *shape)
    cells = winograd.convolve_fp32(images.movedim(1, -1), conv.weight, conv.bias, along_y=along_y)
    torch.testing.assert_close(cells.movedim(-1, 1).double(), conv.double()(images.double()), atol=5e-5, rtol=0)


@pytest.mark.parametrize("along_y", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_fp32_hides_no_nonfinite_value(value, along_y):
    conv, images = layer(2, 2, 3, padding=1), torch.rand(1, 2, 13, 13, 4)
    images[0, 0, 0, 12, 0] = images[0, 1, 6, 5, 3] = value
    cells = winograd.convolve_fp32(images.movedim(1, -1), conv.weight, conv.bias, along_y=along_y)
    assert not cells.movedim(-1, 1)[~conv(images).isfinite()].isfinite().any()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize(
    ("channels", "kernel", "dtype", "tolerance"),
    [
        (16, 1, torch.float32, 1e-6),
        (16, 3, torch.float32, 1e-5),
        (128, 3, torch.float32, 5e-5),
        (128, 3, torch.bfloat16, 0.03),
    ],
)
def test_each_fast_path_is_taken_and_agrees_with_torch(monkeypatch, channels, kernel, dtype, tolerance, layout):
    monkeypatch.setattr(convolutions, "_MIN_PLANE", 0)
    conv = layer(channels, channels + 1, kernel, padding=kernel // 2, bias=kernel == 1)
    images = torch.rand(2, channels, 7, 3, 2).contiguous(memory_format=layout)
    expected = conv(images)
    conv.register_forward_pre_hook(lambda *_: pytest.fail("The direct convolution ran."))
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        result = FastConv(conv)(images)
    assert result.dtype == dtype
    torch.testing.assert_close(result.float(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_small_inputs_and_narrow_layers_in_half_precision_stay_direct(monkeypatch, dtype):
    if dtype != torch.float32:
        monkeypatch.setattr(convolutions, "_MIN_PLANE", 0)
    conv, images = layer(16, 16, 3, padding=1), torch.rand(1, 16, 4, 4, 4)
    with torch.autocast("cpu", dtype if dtype != torch.float32 else None, enabled=dtype != torch.float32):
        assert torch.equal(FastConv(conv)(images), conv(images))


def test_only_plain_convolutions_are_replaced():
    plain = [layer(16, 16, 3, padding=1), layer(16, 3, 1)]
    options = [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}, {"padding": 0}]
    others = [layer(16, 16, 3, **{"padding": 1} | option) for option in options]
    others += [layer(1, 16, 3, padding=1), layer(16, 16, 5, padding=2), layer(16, 16, 1, padding=1)]
    network = nn.Sequential(*plain, *others)
    use_fast_convolutions(network)
    assert [conv.direct for conv in network if isinstance(conv, FastConv)] == plain


@pytest.mark.parametrize(("channels", "shape"), [(16, (1, 4, 3)), (16, (20, 7, 5)), (128, (13, 6, 4))])
def test_a_tower_in_one_buffer_gives_torchs_output_and_leaves_its_input(monkeypatch, channels, shape):
    monkeypatch.setattr(convolutions, "_MIN_PLANE", 0)
    monkeypatch.setattr(winograd, "_F6_CELLS", 1)  # several slabs
    network = nn.Sequential(zoo_tower(channels)).requires_grad_(False)
    for values in network.parameters():
        values.add_(0.1 * torch.randn_like(values))
    images = torch.randn(1, *shape, channels).movedim(-1, 1)
    before, expected = images.clone(), network(images)
    use_fast_convolutions(network)
    assert type(network[0]) is FastTower
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=0)
    assert torch.equal(images, before)
    images[0, 0, 0, 0, 0] = torch.inf
    assert network(images).isnan().any()


def test_blocks_that_add_in_place_give_the_maps_of_monais():
    features, images = ResNet50Features().eval().requires_grad_(False), torch.rand(1, 1, 32, 32, 16)
    for norm in features.modules():
        if isinstance(norm, nn.BatchNorm3d):
            norm.bias.normal_(std=0.1)
    expected = features(images)
    features.fold_batch_norm()
    use_fast_convolutions(features)
    assert sum(isinstance(block, FastBottleneck) for block in features.modules()) == 7
    torch.testing.assert_close(features(images), expected, atol=1e-4, rtol=1e-4)
