"""What runs after the detector: crop classifiers, the calibration of the combined score, and a mass network."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from lungdet.errors import LungdetError
from lungdet.model.classifier import CropClassifier
from lungdet.model.mass_network import MassNetwork

PREFIX = "second_stage."  # of its entries in a weights file


class SecondStage(nn.Module):
    """Either part may be left out. The calibration holds only for the detector that it was trained with.

    Args:
        classifiers: Each takes (B, 1, 24, 24, 24) crops to (B,) logits. Their logits are averaged.
        mass_network: Takes (B, 1, X, Y, Z) coarse images to (B, 2, X, Y, Z) logits, as `MassNetwork` does.
    """

    calibration: Tensor

    def __init__(self, classifiers: Sequence[nn.Module] = (), mass_network: nn.Module | None = None) -> None:
        super().__init__()
        self.classifiers, self.mass_network = nn.ModuleList(classifiers), mass_network
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))  # slope and offset, for the combined logit
        self.eval()

    def entries(self) -> dict[str, Tensor]:
        """What to add to the detector's weights file."""
        state = self.state_dict(prefix=PREFIX)
        return {
            name: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, value in state.items()
        }

    @classmethod
    def from_entries(cls, state: Mapping[str, Any], name: object) -> Self | None:
        """The second stage in the state dict of the weights file `name`, or None if it has none."""
        own = {key.removeprefix(PREFIX): value for key, value in state.items() if key.startswith(PREFIX)}
        if not own:
            return None
        members = {key.split(".")[1] for key in own if key.startswith("classifiers.")}
        has_masses = any(key.startswith("mass_network.") for key in own)
        with torch.random.fork_rng(devices=[]):
            stage = cls([CropClassifier() for _ in members], MassNetwork() if has_masses else None)
        remedy = "Copy the file again, or turn the second stage off."
        try:
            stage.load_state_dict(own)
        except RuntimeError as error:
            raise LungdetError(f"The second stage in {name} does not fit this lungdet's networks. {remedy}") from error
        if not all(value.isfinite().all() for value in own.values()) or stage.calibration[0] <= 0:
            raise LungdetError(f"The second stage in {name} holds NaN, infinity or an invalid calibration. {remedy}")
        return stage.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
