"""Lets a clone or a copied bundle import `scripts/lungdet`, or run it with `python -m lungdet`, uninstalled."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

spec = spec_from_file_location("lungdet", Path(__file__).parent / "scripts" / "lungdet" / "__init__.py")
sys.modules["lungdet"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["lungdet"])

if __name__ == "__main__":
    from lungdet.cli import main

    main()
