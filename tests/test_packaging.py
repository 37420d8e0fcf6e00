import ast
import graphlib
import inspect
import re
import shutil
import subprocess
import tomllib

import pytest

import lungdet
from tests.running import ROOT, python, read_json

# Each may import only those before it.
FLOORS = ["errors", "phrases", "identities", "row_keys", "geometry", "records", "files", "key_values", "settings"]
FLOORS += ["distributed", "devices"]
FLOORS += ["parts", "task_table", "ops", "scans", "anatomy", "labels", "preprocess", "detector", "second_stage"]
FLOORS += ["planning", "measurement", "pipeline", "assessment", "followup", "scoring", "output", "report", "review"]
FLOORS += ["cohort", "training", "config"]
FLOORS += ["tasks", "hosts", "api", "cli", "__main__", "__init__"]
PACKAGE = ROOT / "scripts/lungdet"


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


def imports_by_module():
    """Also those for types, and those inside functions."""
    modules = {
        ".".join(("lungdet", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {name: set() for name in modules if name != "lungdet"}
    for name, found in imports.items():
        for node in ast.walk(ast.parse(modules[name].read_text())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                found.update(one if one in modules else node.module for one in inner)
        found.intersection_update(imports)
    return imports


def test_each_floor_imports_only_from_those_below():
    def floor(module):
        return FLOORS.index(module.split(".")[1])

    imports = imports_by_module()
    assert [(name, other) for name in imports for other in imports[name] if floor(other) > floor(name)] == []


def test_no_modules_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(imports_by_module()).static_order())
    assert order.index("lungdet.errors") < order.index("lungdet.cli")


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
