"""The shipped weights on real cancers, which they were not trained on."""

import nibabel
import numpy as np

import lungdet
from lungdet.geometry import RAS_TO_LPS, transform_points
from tests.running import SHIPPED


def test_a_hilar_cancer_is_one_finding_of_about_its_size(real_data):
    mask = nibabel.load(real_data / "more_scans/113_HM10395_mask.nii.gz")
    contour = transform_points(np.argwhere(np.asanyarray(mask.dataobj)), RAS_TO_LPS @ mask.affine)
    model = lungdet.load_model(SHIPPED, measurement=False)
    result = model.detect(real_data / "more_scans/113_HM10395.nii.gz")
    findings = result.findings[result.findings.scores >= model.threshold]
    (diameter,) = findings.diameters[np.linalg.norm(findings.centres - contour.mean(0), axis=1) < 26]
    assert 0.75 < diameter / np.ptp(contour, axis=0).mean() < 1.25
    assert len(result.findings) < 100
    assert [event.kind for event in result.events] == ["unexplained_opacity"]
