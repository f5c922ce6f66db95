"""Matching of images and LiDAR sweeps by time."""
