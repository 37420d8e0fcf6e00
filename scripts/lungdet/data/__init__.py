"""Scans and labels, from the files that users have to the patches that a network trains on."""
