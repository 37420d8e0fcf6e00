"""Outlines, sizes and nodule type."""
