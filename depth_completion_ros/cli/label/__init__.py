"""`depth-completion label`."""
