"""Procedural streets and rooms, ray-cast in torch for a simulated camera and LiDAR."""
