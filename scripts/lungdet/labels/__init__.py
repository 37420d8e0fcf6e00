"""Annotations in every format, data lists, splits and the label checks."""
