import ast
import inspect
import re
import shutil
import subprocess
import tomllib

import pytest

import lungdet
from tests.running import ROOT, python, read_json

# Each may import those before it.
LAYERS = ["errors", "records", "files", "key_values", "settings", "geometry", "distributed", "devices", "ops"]
LAYERS += ["scans", "labels", "preprocess", "augment", "model", "planning", "measurement", "scoring", "output"]
LAYERS += ["inference", "training", "parts", "tasks", "config", "monai_label", "wiring", "engine", "api"]
LAYERS += ["cli", "__main__", "__init__"]


def test_the_metadata_is_kept_twice_and_names_this_version_and_its_dependencies():
    assert (ROOT / "metadata.json").read_bytes() == (ROOT / "configs/metadata.json").read_bytes()
    metadata = read_json(ROOT / "metadata.json")
    assert metadata["version"] == lungdet.__version__
    assert metadata["version"] in metadata["changelog"]
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.split("[<>=]", name)[0] for name in required}
    assert names == {"monai", "numpy", "torch", *metadata["required_packages_version"]}


def test_every_part_documents_every_argument_and_is_in_the_manual():
    manual = (ROOT / "docs/customising.md").read_text()
    for name in lungdet.parts.PARTS:
        part = getattr(lungdet, name)
        assert f"`{name}`" in manual
        assert [
            argument for argument in inspect.signature(part).parameters if f" {argument}: " not in part.__doc__
        ] == []


def test_imports_run_one_way():
    for path in (ROOT / "scripts/lungdet").rglob("*.py"):
        own = LAYERS.index(path.relative_to(ROOT / "scripts/lungdet").parts[0].removesuffix(".py"))
        source = re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", path.read_text())
        modules = [node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
        later = [name for name in modules if name.startswith("lungdet.") and LAYERS.index(name.split(".")[1]) > own]
        assert later == [], path


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_detects_from_another_folder_and_never_writes_inside_itself(phantoms, tmp_path, way):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "demo", "eval"))
    if way == "wheel":
        assert python("-m", "build", "--wheel", "--no-isolation", cwd=source).returncode == 0
        (package,) = (source / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    done = python("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, package)
    assert done.returncode == 0, done.stderr

    work.mkdir()
    before, scan = sorted(site.rglob("*")), phantoms.parent / "phantom-05.nii.gz"
    done = python(site / "bin/lungdet", "detect", "--input", scan, cwd=work, PYTHONPATH=str(site))
    assert done.returncode == 0, done.stderr
    assert str(site / "lungdet/bundle/models/model.pt") in done.stdout
    assert read_json(work / "eval/detections.json")[0]["box"]
    assert sorted(site.rglob("*")) == before
