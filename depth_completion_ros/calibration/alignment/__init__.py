"""Targetless camera-LiDAR calibration, by aligning depth edges with image edges."""
