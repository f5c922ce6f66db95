"""`depth-completion run`."""
