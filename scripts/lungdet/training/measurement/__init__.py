"""Training of the network that outlines findings, and of the rule that gives their type."""
