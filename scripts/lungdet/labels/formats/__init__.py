"""One module for each format of label files. `registry.py` lists them."""
