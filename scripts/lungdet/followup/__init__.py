"""One patient over time: the visits, their registration, and each nodule from visit to visit."""
