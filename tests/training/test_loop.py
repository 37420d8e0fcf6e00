import os
import signal

import pytest
import torch
from torch import nn

from lungdet.errors import LungdetError, StoppedBySignalError
from lungdet.training.loop import fit, seeded


class Regression(nn.Module):
    """`accident` is called with the number of each call, and returns a factor for the input."""

    def __init__(self, accident=lambda call: 1.0):
        super().__init__()
        self.network = seeded(lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 1)), 0)
        self.accident, self.calls = accident, 0

    def forward(self, rng):
        self.calls += 1
        inputs = torch.from_numpy(rng.normal(size=(64, 3))).float() * self.accident(self.calls)
        return (self.network(inputs)[:, 0] - inputs[:, 0]).square().mean()


def train(objective, path, **changes):
    fit(objective, **{"steps": 60, "seed": 0, "fingerprint": "a", "learning_rate": 0.1} | changes, checkpoint=path)
    return objective


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_a_checkpoint_from_which_the_same_weights_are_reached(tmp_path, number):
    whole = train(Regression(), tmp_path / "whole.pt")
    with pytest.raises(StoppedBySignalError, match="after step 7"):
        train(Regression(lambda call: (call == 7 and os.kill(os.getpid(), number)) or 1.0), tmp_path / "part.pt")
    resumed = train(Regression(), tmp_path / "part.pt")
    assert resumed.calls == 53
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_another_run_is_refused_on_resume_and_otherwise_keeps_the_checkpoint(tmp_path):
    train(Regression(), path := tmp_path / "a.pt")
    before = path.read_bytes()
    with pytest.raises(LungdetError, match="different steps, data"):
        train(Regression(), path, steps=5, fingerprint="b")
    train(Regression(), path, steps=5, resume=False)
    assert (tmp_path / "a.1.pt").read_bytes() == before != path.read_bytes()


def test_steps_with_nan_are_skipped_and_training_stops_if_they_persist(tmp_path):
    network = train(Regression(lambda call: 1.0 if call % 5 else torch.nan), tmp_path / "a.pt").network
    assert network(torch.eye(3))[:, 0].tolist() == pytest.approx([1, 0, 0], abs=0.25)
    with pytest.raises(LungdetError, match="diverged at step 30"):
        train(Regression(lambda call: 1.0 if call <= 10 else torch.nan), tmp_path / "b.pt")


def test_a_narrower_networks_checkpoint_of_format_1_resumes_to_its_own_output(tmp_path):
    def regression(width, accident=lambda call: 1.0):
        objective = Regression(accident)
        layers = lambda: nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 1))  # noqa: E731
        objective.network = seeded(layers, 0)
        return objective

    whole, path = train(regression(4), tmp_path / "whole.pt", steps=12), tmp_path / "part.pt"
    with pytest.raises(StoppedBySignalError):
        train(regression(4, lambda call: (call == 7 and os.kill(os.getpid(), signal.SIGTERM)) or 1.0), path, steps=12)
    with pytest.raises(LungdetError, match="another network"):
        train(regression(6), path, steps=12)
    torch.save(torch.load(path) | {"format_version": 1}, path)
    resumed = train(regression(6), path, steps=12)
    torch.testing.assert_close(resumed.network(torch.eye(3)), whole.network(torch.eye(3)), atol=1e-3, rtol=0)
