"""Plausibility checks of the input."""
