"""Upsamples the rendered local map, and merges it into the maps of a frame."""

# mypy: allow-untyped-defs

import cv2
import numpy as np

from depth_completion_ros.inference.local_map.grid import LOG_INTENSITY, make_kernel_image
from depth_completion_ros.inference.local_map.observation import MAX_SLOPE, DepthMaps, Observation
from depth_completion_ros.inference.postprocessing.thresholds import MAP_CONFIDENCE
from depth_completion_ros.utils.jit import jit_compile, jit_inline


def merge_map_depth(
    maps: DepthMaps,
    inverse_depth: np.ndarray,
    observation: Observation,
    image: np.ndarray,
    valid_mask: np.ndarray | None,
    min_confidence: float,
) -> None:
    """Write `inverse_depth` into the pixels of `maps` whose confidence is below `MAP_CONFIDENCE`.

    `inverse_depth` is in 1/m in the grid of `observation`, and 0 for none. `image` (H, W, 3) uint8 locates
    the depth edges inside a cell. Pixels where `valid_mask` (H, W) is False are not written, and `maps.depth`
    only if `min_confidence` is at most `MAP_CONFIDENCE`.
    """
    # The padding gives every pixel four surrounding cells.
    padded = cv2.copyMakeBorder(inverse_depth, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    # Cell (i, j) of these holds the extremes of the 2x2 cells that start at it.
    nearest, farthest = (f(padded, np.ones((2, 2), np.uint8), anchor=(0, 0)) for f in (cv2.dilate, cv2.erode))
    cell_from_pixel = observation.grid.cell_from_pixel + np.array([0, 0, 1])
    _merge_kernel(
        padded,
        nearest - farthest < MAX_SLOPE * nearest,
        cv2.distanceTransform((nearest == 0).view(np.uint8), cv2.DIST_C, 3),
        observation.colors,
        cell_from_pixel.astype(np.float32),
        make_kernel_image(image),
        LOG_INTENSITY,
        make_kernel_image(np.ones((0, 0), bool) if valid_mask is None else valid_mask),
        bool(min_confidence <= MAP_CONFIDENCE),
        tuple(maps),
    )


@jit_inline
def _find_most_similar_cell(colors, row, column, red, green, blue):
    """Return the padded grid's cell that is nearest in color, of the 2x2 that start at `row`, `column`."""
    best_row, best_column, min_distance = row, column, np.float32(np.inf)
    for i in range(row, row + 2):
        for j in range(column, column + 2):
            y, x = min(max(i - 1, 0), colors.shape[0] - 1), min(max(j - 1, 0), colors.shape[1] - 1)
            distance = abs(colors[y, x, 0] - red) + abs(colors[y, x, 1] - green) + abs(colors[y, x, 2] - blue)
            if distance < min_distance:
                best_row, best_column, min_distance = i, j, distance
    return best_row, best_column


@jit_compile
def _merge_kernel(
    cells, is_smooth, distances, colors, cell_from_pixel, image, log_intensity, valid_mask, is_published, maps
):
    """Interpolate on a smooth surface. At an edge, take one cell's depth, or none, never a mixture.

    `distances` counts the cells to the nearest one with a depth, so that empty regions are skipped.
    """
    depth, dense, confidence = maps
    (ux, uy, u0), (vx, vy, v0) = cell_from_pixel[0], cell_from_pixel[1]
    pixels_per_cell = np.float32(1) / max(abs(ux), abs(vx))
    for y in range(depth.shape[0]):
        first_u, first_v = uy * np.float32(y) + u0, vy * np.float32(y) + v0
        next_x = 0
        while next_x < depth.shape[1]:
            x = np.uintp(next_x)  # Unsigned indices need no check for a negative value.
            next_x += 1
            u, v = first_u + ux * np.float32(x), first_v + vx * np.float32(x)
            row, column = np.uint32(v), np.uint32(u)
            if distances[row, column] > 0:
                next_x += int(min((distances[row, column] - 1) * pixels_per_cell, depth.shape[1]))
                continue
            if confidence[y, x] >= np.float32(MAP_CONFIDENCE) or (len(valid_mask) and not valid_mask[y, x]):
                continue
            if is_smooth[row, column]:
                du, dv = u - np.float32(column), v - np.float32(row)
                upper = cells[row, column] + du * (cells[row, column + 1] - cells[row, column])
                lower = cells[row + 1, column] + du * (cells[row + 1, column + 1] - cells[row + 1, column])
                value = upper + dv * (lower - upper)
            else:
                red, green = log_intensity[image[y, x, 0]], log_intensity[image[y, x, 1]]
                blue = log_intensity[image[y, x, 2]]
                value = cells[_find_most_similar_cell(colors, int(v), int(u), red, green, blue)]
            if value > 0:
                dense[y, x], confidence[y, x] = np.float32(1) / value, MAP_CONFIDENCE
                depth[y, x] = dense[y, x] if is_published else np.nan
