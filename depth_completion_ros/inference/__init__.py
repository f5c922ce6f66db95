"""Preprocessing, backends and postprocessing."""
