import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real CT in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def real_dicom(real_data, tmp_path_factory):
    """A folder that holds LIDC-IDRI-0001/ and Lung_Dx-A0002/."""
    folder = tmp_path_factory.mktemp("dicom")
    for archive in (real_data / "dicom").glob("*.tar.xz"):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, filter="data")
    return folder
