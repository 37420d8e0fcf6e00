"""Fitting the spacing, window, anchors and patch to the training data. Nothing here imports torch."""
