"""Evaluation of a model and of classical baselines on the same frames."""
