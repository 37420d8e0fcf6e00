import shutil

import pytest
import torch

from benchmarks.stock import seeded_zoo_network
from tests.running import ROOT


@pytest.fixture(scope="session")
def zoo_network():
    return seeded_zoo_network()


@pytest.fixture(scope="session")
def zoo_weights(zoo_network, tmp_path_factory):
    """Seeded weights, written by stock MONAI."""
    path = tmp_path_factory.mktemp("zoo") / "model.pt"
    torch.save(zoo_network.state_dict(), path)
    return path


@pytest.fixture
def bundle(tmp_path):
    folder = tmp_path / "lung_nodule_detection"
    for name in ("configs", "models"):
        shutil.copytree(ROOT / name, folder / name)
    return folder
