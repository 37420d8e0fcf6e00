"""Training patches, their augmentation and pasted nodules."""
