"""Ignite handlers for training, one job a file."""
