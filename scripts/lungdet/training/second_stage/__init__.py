"""Training of what runs after the detector: the crop classifier and the mass network."""
