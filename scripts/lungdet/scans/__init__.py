"""Finding and reading scans, and checking whether they can be trusted."""
