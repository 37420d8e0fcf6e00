"""Lets a clone or a copied bundle import `scripts/lungdet` without installing it."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

spec = spec_from_file_location(__name__, Path(__file__).parent / "scripts" / "lungdet" / "__init__.py")
sys.modules[__name__] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
