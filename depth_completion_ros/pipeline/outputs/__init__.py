"""The output topics and the data derived from depth."""
