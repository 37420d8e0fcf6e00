"""FROC, average precision and their intervals, on plain arrays in millimetres."""
