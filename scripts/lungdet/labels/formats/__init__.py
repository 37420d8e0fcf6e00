"""One module for each family of label formats. `registry.py` lists them."""
