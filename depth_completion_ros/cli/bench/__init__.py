"""`depth-completion bench`."""
