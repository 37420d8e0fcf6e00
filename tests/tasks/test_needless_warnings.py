import logging

from lungdet.hosts.wiring import make_workflow
from tests.running import read_json, run, write_overlay


def test_an_overlay_from_another_folder_gets_no_warning_from_monai(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "monai.bundle.workflows"):
        make_workflow("detect", [write_overlay(tmp_path, {})], {}, set_logging=False)
        logging.getLogger("monai.bundle.workflows").warning("A later warning")
    assert caplog.messages == ["A later warning"]


def test_measure_does_not_warn_of_the_points_that_it_is_there_to_measure(phantoms, tmp_path):
    entry = read_json(phantoms)["training"][0]
    points = tmp_path / "points.csv"
    points.write_text("file,x,y,z\n" + ",".join([entry["image"], *map(str, entry["box"][0][:3])]) + "\n")
    keys = {"dataset_dir": str(phantoms.parent), "annotations": str(points), "unlisted": "unlabelled"}
    for task, warns in (("check", True), ("measure", False)):
        run(task, keys, output_dir=str(tmp_path / task))
        assert ("have no size" in (tmp_path / task / "lungdet.log").read_text()) == warns
