"""The vehicle's motion, and the steps that depend on it."""
