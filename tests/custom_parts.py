"""Parts as a user would write them, for overlays to name."""

from pathlib import Path

import torch
from ignite.engine import Events
from torch import nn
from torch.nn.functional import interpolate

from lungdet.errors import LungdetError


class Broken(nn.Module):
    """Can be built, and raises when it is used as a network, a transform, a loss or a handler."""

    def forward(self, *arguments, **keywords):
        raise RuntimeError("a broken part")

    attach = forward


class PreActivation(nn.Module):
    """Its norm follows its convolution as an attribute, but runs before it."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv3d(1, 8, 4, 4)
        self.conv = nn.Conv3d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm3d(8)

    def forward(self, images):
        return {"only": self.conv(self.norm(self.stem(images)).relu())}


class SmallUNet(nn.Module):
    """No buffers, dropout, levels of unequal width, and a path that is deeper than any level."""

    def __init__(self, activation="ReLU"):
        super().__init__()
        self.steps = nn.ModuleList(
            nn.Sequential(nn.Conv3d(inputs, outputs, 3, 2, 1), nn.GroupNorm(2, outputs), getattr(nn, activation)())
            for inputs, outputs in ((1, 8), (8, 16), (16, 16))
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, images):
        fine = self.steps[0](images)
        middle = self.steps[1](fine)
        return [fine, middle + interpolate(self.dropout(self.steps[2](middle)), scale_factor=2.0)]


class Wrapper(nn.Module):
    """Changes the output in `forward`, which shows whether that is what runs."""

    def __init__(self, inner, shift=0.0):
        super().__init__()
        self.inner, self.shift = inner, shift

    def forward(self, images):
        output = self.inner(images)
        return torch.cat([output[:, :3] + self.shift, output[:, 3:]], dim=1)


class Counter:
    """Writes how far it has counted at the end of a run."""

    def __init__(self, path, step):
        self.path, self.step, self.count = Path(path), step, 0

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._count)
        engine.add_event_handler(Events.COMPLETED, lambda: self.path.write_text(str(self.count)))

    def _count(self):
        self.count += self.step

    def state_dict(self):
        return {"count": self.count, "path": self.path}  # a Path cannot be loaded with weights_only

    def load_state_dict(self, state):
        self.count = state["count"]


class StopInFolder:
    def __init__(self, output_dir, name):
        self.stops = Path(output_dir).name == name

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._stop)

    def _stop(self):
        if self.stops:
            raise LungdetError("stopped on purpose")


class Recorder:
    """Saves the values that the config gave it."""

    def __init__(self, path, **values):
        torch.save(values, path)

    def attach(self, engine):
        pass
