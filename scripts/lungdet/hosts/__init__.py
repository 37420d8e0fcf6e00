"""The ways in for MONAI's bundle runner and MONAI Label."""
