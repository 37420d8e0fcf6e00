# Set PYTHON to use an environment of your own. Nothing is installed then, so that works offline.
VENV := .venv/bin/python
PYTHON ?= $(VENV)
needs = $(if $(filter $(VENV),$(PYTHON)),.venv/$(1))
DATA ?= ../shared/data
TESTS ?= -n 2 --dist worksteal

.PHONY: demo test pytest test-oldest lint gpu-check monai-label-check

demo: $(call needs,has-runtime)
	$(PYTHON) -m lungdet demo

# Side by side, as mypy uses one core. The environment comes first, so that only one job installs it.
test: $(call needs,has-tests)
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# With bytecode, or every process that a test starts would compile the package again.
pytest: $(call needs,has-tests)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest $(TESTS)

test-oldest: .venv-oldest/has-tests
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest $(TESTS)

lint: $(call needs,has-tests)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

gpu-check: $(call needs,has-tests)
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(PYTHON) -m pytest -k cuda tests/ops tests/training/test_on_gpu.py
	$(PYTHON) -m benchmarks.ops --device cuda
	$(PYTHON) -m benchmarks.speed $(DATA) --device cuda

monai-label-check: $(call needs,has-tests) .venv-label/monailabel
	PYTHONPATH=.venv-label $(PYTHON) -m pytest tests/hosts/check_monai_label.py

# MONAI Label requires gigabytes that its bundle task never imports, so it gets a folder with only what it does.
.venv-label/monailabel:
	$(PYTHON) -m pip install --quiet --target .venv-label expiring_dict itk-io pydantic-settings pynrrd scikit-image shapely
	$(PYTHON) -m pip install --quiet --target .venv-label --no-deps monailabel==0.8.5

.venv/has-runtime: pyproject.toml
	test -x $(VENV) || python3 -m venv .venv
	$(VENV) -m pip install --quiet --editable .
	touch $@

.venv/has-tests: pyproject.toml
	test -x $(VENV) || python3 -m venv .venv
	$(VENV) -m pip install --quiet --editable ".[test]" torch==2.14.1 torchvision==0.29.1
	touch $@ .venv/has-runtime

# Every dependency at exactly its lower bound in pyproject.toml.
.venv-oldest/has-tests: pyproject.toml
	test -x $(@D)/bin/python || python3 -m venv $(@D)
	sed -n 's/^ *"\(.*\)>=\(.*\)",.*/\1==\2/p' pyproject.toml > $(@D)/oldest.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/oldest.txt --editable ".[test]"
	touch $@
