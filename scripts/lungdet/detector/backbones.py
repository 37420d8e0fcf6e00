"""The built-in feature extractors: a body, and a feature pyramid on top of it."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool3d
from torch.nn.utils.fusion import fuse_conv_bn_eval


def _fold(parent: nn.Module, conv_name: str, norm_name: str) -> None:
    """Merge a BatchNorm into the convolution that `parent` is known to call just before it."""
    conv, norm = getattr(parent, conv_name), getattr(parent, norm_name)
    if type(conv) is nn.Conv3d and type(norm) is nn.BatchNorm3d and norm.track_running_stats:
        setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
        setattr(parent, norm_name, nn.Identity())


class ConvUnit(nn.Sequential):
    """A convolution, BatchNorm and ReLU6."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> None:
        conv = nn.Conv3d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        super().__init__(conv, nn.BatchNorm3d(outputs), nn.ReLU6(inplace=True))

    def fold_batch_norm(self) -> None:
        """In place, and for evaluation only."""
        _fold(self, "0", "1")


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(ConvUnit(channels, channels), ConvUnit(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class CompactFeatures(nn.Module):
    """Features at strides 4 and 8.

    Every unit ends in ReLU6, so no convolution sees a value over 18, whatever the weights. In evaluation BatchNorm
    is a fixed scale and shift, so a feature depends on nothing but the voxels near it. The pyramid is normalised
    too: MONAI's is not, and under AdamW it grows until the heads saturate.
    """

    def __init__(self) -> None:
        super().__init__()
        self.out_channels = 48
        fine = nn.Sequential(ConvUnit(1, 16, 2), ConvUnit(16, 16), ConvUnit(16, 48, 2), _Residual(48))
        coarse = nn.Sequential(ConvUnit(48, 96, 2), _Residual(96))
        self.body = nn.ModuleDict({"fine": fine, "coarse": coarse})
        self.top_down = ConvUnit(96, 48, kernel=1)
        self.fine_level = nn.Sequential(ConvUnit(48, 48), ConvUnit(48, self.out_channels))
        self.coarse_level = ConvUnit(96, self.out_channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        """(B, 1, X, Y, Z) images to two maps, the finer first."""
        fine = self.body["fine"](images)
        coarse = self.body["coarse"](fine)
        merged = fine + interpolate(self.top_down(coarse), scale_factor=2.0)
        return [self.fine_level(merged), self.coarse_level(coarse)]


class ResNet50Features(nn.Module):
    """The first two stages of ResNet-50 and a pooled third level, under the model zoo's names."""

    def __init__(self) -> None:
        # Imported here, so that detection with `compact` does not wait for MONAI's import.
        from monai.networks.blocks.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
        from monai.networks.nets.resnet import ResNet

        super().__init__()
        self.out_channels = 256
        # The last two stages are never run, so they are built as small as ResNet allows.
        stride: Any = (2, 2, 1)  # MONAI annotates it as one number
        resnet = ResNet("bottleneck", [3, 4, 1, 1], [64, 128, 1, 1], n_input_channels=1, conv1_t_stride=stride)
        used = ("conv1", "bn1", "act", "maxpool", "layer1", "layer2")
        self.body = nn.ModuleDict({name: getattr(resnet, name) for name in used})
        self.fpn = FeaturePyramidNetwork(3, [256, 512], self.out_channels, LastLevelMaxPool(3))

    def forward(self, images: Tensor) -> list[Tensor]:
        """The three levels that `fpn` would give. It holds five of the largest maps at once, and this holds three."""
        fine = images
        for name, module in self.body.items():
            if name != "layer2":
                fine = module(fine)
        coarse = self.fpn.inner_blocks[1](self.body["layer2"](fine))
        fine = self.fpn.inner_blocks[0](fine)
        fine = fine + interpolate(coarse, size=fine.shape[2:])
        coarse = self.fpn.layer_blocks[1](coarse)
        return [self.fpn.layer_blocks[0](fine), coarse, max_pool3d(coarse, [1, 1, 1], [2, 2, 2])]

    def fold_batch_norm(self) -> None:
        """In place, and for evaluation only."""
        _fold(self.body, "conv1", "bn1")
        for block in (*self.body["layer1"].children(), *self.body["layer2"].children()):
            for number in (1, 2, 3):
                _fold(block, f"conv{number}", f"bn{number}")
            if isinstance(block.downsample, nn.Sequential):
                _fold(block.downsample, "0", "1")
