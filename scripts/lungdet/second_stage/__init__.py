"""What follows the detector: crop classifiers, and the network that finds masses."""
