"""The two feature extractors: a body, and a feature pyramid on top of it."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import interpolate


def _unit(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    conv = nn.Conv3d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm3d(outputs), nn.ReLU6(inplace=True))


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_unit(channels, channels), _unit(channels, channels))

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
        self.channels = 48
        fine = nn.Sequential(_unit(1, 16, 2), _unit(16, 16), _unit(16, 48, 2), _Residual(48))
        coarse = nn.Sequential(_unit(48, 96, 2), _Residual(96))
        self.body = nn.ModuleDict({"fine": fine, "coarse": coarse})
        self.top_down = _unit(96, 48, kernel=1)
        self.fine_level = nn.Sequential(_unit(48, 48), _unit(48, self.channels))
        self.coarse_level = _unit(96, self.channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.body["fine"](images)
        coarse = self.body["coarse"](fine)
        merged = fine + interpolate(self.top_down(coarse), scale_factor=2.0)
        return [self.fine_level(merged), self.coarse_level(coarse)]


class ResNet50Features(nn.Module):
    """The first two stages of ResNet-50 and a pooled third level, under the model zoo's names."""

    def __init__(self) -> None:
        # Imported here to spare `compact` the wait.
        from monai.networks.blocks.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool
        from monai.networks.nets.resnet import ResNet

        super().__init__()
        self.channels = 256
        # The last two stages are never run, so they are built as small as ResNet allows.
        stride: Any = (2, 2, 1)  # MONAI annotates it as one number
        resnet = ResNet("bottleneck", [3, 4, 1, 1], [64, 128, 1, 1], n_input_channels=1, conv1_t_stride=stride)
        used = ("conv1", "bn1", "act", "maxpool", "layer1", "layer2")
        self.body = nn.ModuleDict(OrderedDict((name, getattr(resnet, name)) for name in used))
        self.fpn = FeaturePyramidNetwork(3, [256, 512], self.channels, LastLevelMaxPool(3))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = images
        stages: dict[str, Tensor] = {}
        for name, module in self.body.items():
            x = module(x)
            if name.startswith("layer"):
                stages[name] = x
        return list(self.fpn(stages).values())
