"""`depth-completion doctor`."""
