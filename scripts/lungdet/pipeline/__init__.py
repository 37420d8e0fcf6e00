"""One scan from its image to its result, and building the parts for that from the keys."""
