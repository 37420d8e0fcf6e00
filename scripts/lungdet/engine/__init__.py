"""The Ignite trainer and evaluator, and their handlers."""
