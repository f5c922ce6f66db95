"""The column layout of a scene table: (columns, scenes, primitives), in float32.

The world has x forward, y left and z up, in meters. Every primitive is the cube [-1, 1]^3 of its local
frame, intersected with the quadric sum(roundness * p^2) <= 1. This covers boxes, cylinders and ellipsoids.
"""

import numpy as np

CENTER = slice(0, 3)
AXES = slice(3, 12)  # local_from_world, row by row; each row is a unit axis divided by its half size
HALF_SIZE = slice(12, 15)
ROUNDNESS = slice(15, 18)
HOLE_FREQUENCY = 18  # periods per meter of the hole pattern
POROSITY = 19  # fraction of the surface that is open
IS_FOLIAGE = 20  # 1 where the holes are gaps between leaves, 0 where they are slots across local x
GEOMETRY = slice(0, 21)

COLOR = slice(21, 24)  # linear RGB albedo
PATTERN_COLOR = slice(24, 27)
PATTERN = 27  # index into the texture atlas
PATTERN_SCALE = slice(28, 30)  # tiles per meter, horizontal and vertical
PATTERN_ANGLE = 30
NOISE_CONTRAST = 31  # contrast of the fine noise
GLOSS = 32
EMISSION = 33
APPEARANCE = slice(0, 34)

RETURN_PROBABILITY = 34  # of a LiDAR pulse at short range
RANGE_FRACTION = 35  # fraction of the LiDAR's range at which returns fade
IS_TRANSPARENT = 36  # 1 where the LiDAR passes through, as through glass
VELOCITY = slice(37, 39)  # m/s along world x and y
COLUMN_COUNT = 39

BOX = (0.0, 0.0, 0.0)
SPHERE = (1.0, 1.0, 1.0)
CYLINDER_Z = (1.0, 1.0, 0.0)
CYLINDER_Y = (1.0, 0.0, 1.0)
ROUNDED_BOX = (0.45, 0.45, 0.45)
SOFT_BOX = (0.62, 0.62, 0.62)


def compute_rotation(yaw: np.ndarray, pitch: np.ndarray, roll: np.ndarray) -> np.ndarray:
    """Return (3, 3, ...) world_from_local for equally shaped angles in rad. Positive pitch lowers x."""
    cy, sy, cp, sp, cr, sr = (f(angle) for angle in (yaw, pitch, roll) for f in (np.cos, np.sin))
    x_row = cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr
    y_row = sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr
    return np.array([x_row, y_row, (-sp, cp * sr, cp * cr)])
