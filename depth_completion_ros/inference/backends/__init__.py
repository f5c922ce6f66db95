"""Execution of the estimator on each device, with fallback, autotuning and export."""
