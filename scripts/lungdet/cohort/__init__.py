"""Many scans: which the keys name, the loop over them, and their result files."""
