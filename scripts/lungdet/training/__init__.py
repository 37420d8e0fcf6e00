"""The trainer, its defaults and its batches."""
