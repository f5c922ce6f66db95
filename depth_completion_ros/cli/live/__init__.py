"""Clients of the running node, shared by `demo`, `play` and `bench`."""
