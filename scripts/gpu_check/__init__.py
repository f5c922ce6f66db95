"""`make gpu-check`: validates and times everything that runs on a GPU."""
