import re

import nibabel
import numpy as np
import pytest
import SimpleITK
from monai.transforms import LoadImage

import lungdet
from tests.running import ROOT, SHIPPED, read_json


def test_a_path_and_every_kind_of_image_give_the_same_findings(phantoms):
    model, path = lungdet.load_model(SHIPPED, precision="fp32"), phantoms.parent / "phantom-05.nii.gz"
    expected = model.detect(path).findings
    nodules = np.array(read_json(phantoms)["validation"][0]["box"])
    assert np.linalg.norm(nodules[:, :3] - expected.centres[0], axis=1).min() < 2

    nifti = nibabel.load(path)
    array = (nifti.get_fdata(), np.diag([-1, -1, 1, 1]) @ nifti.affine)
    for arguments in ([nifti], [SimpleITK.ReadImage(path)], [LoadImage(ensure_channel_first=True)(path)], array):
        np.testing.assert_allclose(model.detect(*arguments).findings.boxes, expected.boxes, atol=0.01)
    with pytest.raises(lungdet.LungdetError, match="Give its affine"):
        model.detect(array[0])


def test_the_documented_example_runs(phantoms, tmp_path, monkeypatch, capsys):
    (tmp_path / "scan.nii.gz").symlink_to(phantoms.parent / "phantom-05.nii.gz")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1], {})
    assert " mm at " in capsys.readouterr().out
