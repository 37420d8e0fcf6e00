"""No name gets out with --pseudonyms, weights reveal nobody, and nothing leaves the machine."""

import gzip
import hashlib
import shutil

import monai
import pytest
import torch

from lungdet.labels.leakage import secret_file
from lungdet.scans.phantoms import phantom, save_nifti
from tests.labels.writing import write
from tests.running import python, read_csv, read_json, run, write_csv
from tests.writing import ORIGIN, ct_slices, write_series, write_volume

NAMES = ("Quixote", "Dulcinea", "Rocinante", "Panza", "Carrasco", "Montesinos", "Cervantes", "48151623", "Müller")
TRACKING = {} if monai.__version__ == "1.6.0" else {"tracking": "mlflow"}  # see test_stock_parts.py
SHORT = {"epochs": 1, "steps_per_epoch": 1, "batch_size": 1, "patch_size": [24] * 3, "precision": "fp32"}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Names in the folders, files, DICOM headers and labels of three patients."""
    folder, rows = tmp_path_factory.mktemp("cohort") / "Cervantes", ["scan,x,y,z,diameter"]
    for seed, name in enumerate(NAMES[:3]):
        scan, nodules = phantom(seed, extent_mm=(96, 72, 64))
        if seed:
            save_nifti(scan, folder / "scans" / f"{name}, A" / f"{name}.nii.gz")
            centres = nodules.centres
        else:
            x, y, z = scan.affine.diagonal()[:3]
            write_series(folder / "scans" / name, ct_slices(scan.hu, step=(0, 0, z), PixelSpacing=[y, x]), name)
            centres = nodules.centres - scan.affine[:3, 3] + ORIGIN
        rows += [f"{name},{x},{y},{z},{size}" for (x, y, z), size in zip(centres, nodules.diameters, strict=True)]
    return {"dataset_dir": folder / "scans", "annotations": write(folder / "Montesinos.csv", "\n".join(rows))}


def leaks(folder, *texts):
    """The names in the paths and bytes of all files, and in `texts`."""
    contents = {str(number): text.encode() for number, text in enumerate(texts)}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        contents[str(path)] = str(path).encode() + content
    return [(name, where) for where, content in contents.items() for name in NAMES if name.encode() in content]


def test_a_tracked_run_with_exports_failing_scans_and_a_resume_leaves_no_name(cohort, tmp_path, capfd):
    scans = shutil.copytree(cohort["dataset_dir"], tmp_path / "Cervantes")
    write(scans / "Panza.nii", "no scan")
    write_volume(scans / "Montesinos, B.mhd").with_suffix(".raw").unlink()
    (scans / "Carrasco").mkdir()
    keys = {"input": scans, "export": "slicer,masks", "pseudonyms": tmp_path / "key.json", **TRACKING}
    for resume in (False, True):
        with pytest.raises(SystemExit, match="3 of 6 scans failed") as stop:
            run("detect", keys, output_dir=tmp_path / "out", resume=resume)
    assert leaks(tmp_path / "out", str(stop.value), *capfd.readouterr()) == []
    assert len(list(tmp_path.glob("out/masks/*.nii.gz"))) >= 3
    assert (tmp_path / "out/mlruns.db").exists() == bool(TRACKING)
    assert "3 scans were finished before" in (tmp_path / "out/lungdet.log").read_text()
    key = {row["pseudonym"]: row["path"] for row in read_json(tmp_path / "key.json")["scans"]}
    failed = [key[row["scan_id"]] for row in read_csv(tmp_path / "out/scans.csv") if row["status"] == "failed"]
    assert sorted(failed) == [str(scans / name) for name in ("Carrasco", "Montesinos, B.mhd", "Panza.nii")]

    with pytest.raises(SystemExit):  # the search can fail
        run("detect", input=scans / "Panza.nii", output_dir=tmp_path / "plain")
    assert leaks(tmp_path / "plain")


def test_checking_training_evaluating_and_scoring_leave_no_name(cohort, tmp_path, capfd):
    keys = cohort | {"bundle_root": tmp_path / "run", "pseudonyms": tmp_path / "key.json"}
    run("train", keys | SHORT | TRACKING, weights="shipped", test_share=0.3, cache_dir=tmp_path / "run/cache")
    run("evaluate", keys)
    assert leaks(tmp_path / "run", *capfd.readouterr()) == []
    run("detect", input=cohort["dataset_dir"], output_dir=tmp_path / "plain")
    run("score", keys, predictions=tmp_path / "plain/detections.json", output_dir=tmp_path / "run/scored")
    assert "has no pictures" not in (tmp_path / "run/scored/lungdet.log").read_text()
    mistyped = write(tmp_path / "rows.csv", cohort["annotations"].read_text() + "\nPanza,1,2,3,4")
    for task in ("check", "measure"):
        with pytest.raises(SystemExit, match=r"found 1 problem|labels"):
            run(task, keys, annotations=mistyped, output_dir=tmp_path / "run" / task)
    assert leaks(tmp_path / "run") == []


def test_a_blinded_review_is_read_with_its_key(cohort, tmp_path):
    keys = {"input": cohort["dataset_dir"], "pseudonyms": tmp_path / "key.json"}
    run("detect", keys, output_dir=tmp_path / "found")
    rows = [
        row | {"verdict": "accept", "remark": "seen", "patient": "Panza"}
        for row in read_csv(tmp_path / "found/findings.csv")
    ]
    run("measure", keys, annotations=write_csv(tmp_path / "review.csv", rows), output_dir=tmp_path / "out")
    columns = ("scan_id", "finding", "coordX", "remark")
    measured = read_csv(tmp_path / "out/findings.csv")
    assert [[row[name] for name in columns] for row in measured] == [[row[name] for name in columns] for row in rows]
    assert leaks(tmp_path / "out") == []


def test_an_output_folder_keeps_to_one_key_or_to_none_and_never_holds_the_key(tmp_path):
    keys = {"input": write_volume(tmp_path / "Panza.mha"), "output_dir": tmp_path / "out"}
    run("detect", keys, pseudonyms=tmp_path / "key.json")
    (tmp_path / "link").symlink_to("out")
    for key, cause in {None: "would add real names", "other.json": "another key", "link/key.json": "outside"}.items():
        with pytest.raises(SystemExit, match=cause):
            run("detect", keys, pseudonyms=key and tmp_path / key, resume=True)
    assert leaks(tmp_path / "out") == []
    run("detect", keys, output_dir=tmp_path / "plain")
    with pytest.raises(SystemExit, match="holds real names"):
        run("detect", keys, output_dir=tmp_path / "plain", pseudonyms=tmp_path / "key.json")


def test_weights_hold_no_hash_of_a_patient_id_and_still_know_their_patients(cohort, tmp_path, monkeypatch):
    run("train", cohort | SHORT, weights="shipped", bundle_root=tmp_path, val_share=0, test_share=0)
    stored = b"".join(one.numpy().tobytes() for one in torch.load(tmp_path / "models/model.pt").values())
    for name in ("MRN-48151623", "mrn-48151623", "Dulcinea", "dulcinea"):
        assert hashlib.sha256(name.encode()).hexdigest()[:12].encode() not in stored
    assert secret_file().stat().st_mode & 0o077 == 0

    write_series(tmp_path / "later/a", ct_slices(series="1.2.8"))  # another scan of the first patient
    shutil.copy(next(cohort["dataset_dir"].rglob("Dulcinea.nii.gz")), tmp_path / "later/renamed.nii.gz")
    entries = [{"image": name, "box": []} for name in ("a", "renamed.nii.gz")]
    keys = {"data_list_file_path": write(tmp_path / "later/list.json", {"validation": entries})}
    run("evaluate", keys, bundle_root=tmp_path)
    assert read_json(tmp_path / "eval/metrics.json")["leakage"]["patients"] == 2
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another account"))
    run("evaluate", keys, bundle_root=tmp_path, output_dir=tmp_path / "other")
    assert read_json(tmp_path / "other/metrics.json")["leakage"]["patients"] == 1


def test_mlflow_has_no_telemetry_once_lungdet_is_imported():
    # The environment is cleared because MLflow also turns it off under pytest or CI.
    program = "import os; os.environ.clear(); import lungdet, mlflow.telemetry as t; print(t.get_telemetry_client())"
    assert python("-c", program).stdout == "None\n"
