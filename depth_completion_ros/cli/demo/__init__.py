"""`depth-completion demo`."""
