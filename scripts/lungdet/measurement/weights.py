"""The measurement's weights file: the outline network, the type rule and the traces of the training data."""

from dataclasses import dataclass
from pathlib import Path

import torch

from lungdet.detector.weights import load_tensors, serialized, widened_state
from lungdet.errors import LungdetError
from lungdet.measurement.density import TypeRule
from lungdet.measurement.network import OutlineNetwork
from lungdet.settings import BUNDLE

SHIPPED = BUNDLE / "models" / "measurement.pt"
FORMAT, FORMAT_VERSION = "lungdet measurement", 3
_WIDER_FROM = 3  # the format in which the network gained two inputs


@dataclass(frozen=True, eq=False)
class MeasurementWeights:
    """The network finds the outline, and the rule tells solid from subsolid."""

    network: OutlineNetwork
    rule: TypeRule
    patients: frozenset[str]  # see `traces`

    def to_bytes(self) -> bytes:
        """Kernels are stored in half precision, which halves the file. They are used in fp32."""
        state = {
            name: value.to("cpu", torch.float16 if value.ndim > 1 else value.dtype).contiguous()
            for name, value in self.network.state_dict().items()
        }
        content = {"network": state, "type_rule": self.rule._asdict(), "patients": sorted(self.patients)}
        shifts = list(self.network.logit_shifts)
        return serialized({"format": FORMAT, "format_version": FORMAT_VERSION, **content, "logit_shifts": shifts})


def read_measurement_weights(path: Path) -> MeasurementWeights:
    """Raises LungdetError, with a remedy, for a file that cannot be used."""
    remedy = "Give a file that `lungdet train_measurement` wrote, or --measurement shipped or False."
    if not path.is_file():
        raise LungdetError(f"The measurement weights {path} do not exist. {remedy}")
    content = load_tensors(path)
    if content.get("format") != FORMAT:
        raise LungdetError(f"{path} holds no measurement weights. {remedy}")
    if content.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise LungdetError(f"{path} has a format that is newer than this lungdet. Upgrade it.")
    with torch.random.fork_rng(devices=[]):
        network = OutlineNetwork()
    try:
        state = content["network"]
        network.load_state_dict(widened_state(state, network) if content["format_version"] < _WIDER_FROM else state)
        factors = {"thick_slices": 0.0} | content["type_rule"]  # formats 1 and 2 lack it
        rule = TypeRule(*(float(factors[name]) for name in TypeRule._fields))
        small, large = map(float, content["logit_shifts"])
        network.logit_shifts = small, large
        if not torch.tensor([*rule, small, large]).isfinite().all():
            raise ValueError
        return MeasurementWeights(network.eval(), rule, frozenset(content["patients"]))
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise LungdetError(f"{path} is incomplete or does not fit the outline network. {remedy}") from error
