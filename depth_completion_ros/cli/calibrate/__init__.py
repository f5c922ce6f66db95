"""`depth-completion calibrate`."""
