"""Ray-primitive intersection.

Rays are grouped into square bundles. A culling step selects each bundle's candidate primitives, so the cost
is nearly independent of the primitive count. Both steps are pure functions that torch.compile fuses.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from depth_completion_ros.training.simulator import primitives as p
from depth_completion_ros.training.simulator.tensors import dot, normalize

TILE_SIZE = 16
MAX_CANDIDATES = 32  # per bundle; the nearest are kept
NO_HIT_M = 1e6
_EAGER_PAIR_COUNT = {"cpu": 1 << 16, "cuda": 1 << 25}  # sized for the cache and for launch overhead
Vector3 = list[Tensor]  # separate x, y and z tensors, which fuse better than a stacked one


def _transform_to_local(shapes: Tensor, origin: Tensor, direction: Tensor) -> tuple[Vector3, Vector3]:
    offset = [origin[i] - shapes[p.CENTER][i] for i in range(3)]
    rows = shapes[p.AXES].split(3)
    start = [row[0] * offset[0] + row[1] * offset[1] + row[2] * offset[2] for row in rows]
    return start, [dot(row, direction) for row in rows]


def _intersect_slabs(start: Vector3, step: Vector3, half: list) -> tuple[Tensor, Tensor]:
    """Return the distances at which rays enter and exit a box with half extents `half`."""
    near, far = [], []
    for origin, direction, extent in zip(start, step, half, strict=True):
        inverse = 1 / direction.abs().clamp(min=1e-12)
        center_offset = origin * torch.where(direction < 0, 1.0, -1.0)
        near.append((center_offset - extent) * inverse)
        far.append((center_offset + extent) * inverse)
    return near[0].maximum(near[1]).maximum(near[2]), far[0].minimum(far[1]).minimum(far[2])


def compute_bundle_entry(shapes: Tensor, bundles: Tensor) -> Tensor:
    """Return the (B, T, P) distance at which each bundle may first hit each primitive, or NO_HIT_M.

    `shapes` is (GEOMETRY, B, 1, P). `bundles` is (8, B, T, 1): the mean origin and direction, and the maximum
    deviation of a ray's origin and direction from them.
    """
    half = shapes[p.HALF_SIZE]
    offset = shapes[p.CENTER] - bundles[:3]
    radius = dot(half, half).sqrt()
    farthest = dot(offset, offset).sqrt() + radius + bundles[6]
    margin = bundles[6] + bundles[7] * farthest
    half_extents = [1 + margin / size for size in half]
    near, far = _intersect_slabs(*_transform_to_local(shapes, bundles[:3], bundles[3:6]), half_extents)
    # Shadow bundles that span a depth edge are wide and overflow, so large primitives get priority.
    rank = near.clamp(min=0) + bundles[6] / radius
    may_hit = (near <= far) & (far > 0) & (shapes[p.POROSITY] < 1)
    return torch.where(may_hit, rank.clamp(max=NO_HIT_M / 2), NO_HIT_M)


def _triangle_wave(x: Tensor) -> Tensor:
    """Return a triangle wave of period 1 in 0..0.5. An exact sine would double the GPU kernel's cost."""
    return (x - x.round()).abs()


def _compute_hole_pattern(shapes: Tensor, start: Vector3, step: Vector3, distance: Tensor) -> Tensor:
    """Return a pattern in about 0..1, in the primitive's frame so that all sensors see the same holes."""
    half, frequency = shapes[p.HALF_SIZE], shapes[p.HOLE_FREQUENCY]
    x, y, z = ((start[i] + distance * step[i]) * (half[i] * frequency) for i in range(3))
    clusters = _triangle_wave(0.21 * x - 0.17 * y + 0.13 * z) + _triangle_wave(0.11 * x + 0.19 * y - 0.23 * z)
    slots = _triangle_wave(x + shapes[p.IS_FOLIAGE] * (0.3 * z + 0.8 * clusters))
    leaves = _triangle_wave(1.1 * y - 0.3 * z + 0.8 * slots) + _triangle_wave(1.2 * z + 0.3 * y - clusters)
    return torch.where(shapes[p.IS_FOLIAGE] > 0, 0.9 * (slots + leaves) + 0.7 * clusters - 0.525, 2 * slots)


def intersect_rays(shapes: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (G, R) distance to the first hit (NO_HIT_M for none), and its (G, R) candidate index.

    `shapes` is (GEOMETRY, G, 1, K). `rays` is (6, G, R, 1): origins and unit directions.
    """
    start, step = _transform_to_local(shapes, rays[:3], rays[3:])
    near, far = _intersect_slabs(start, step, [1.0, 1.0, 1.0])
    # Solve from the closest approach: the quadratic formula suffers cancellation on distant thin poles.
    weight = shapes[p.ROUNDNESS]
    scaled = [weight[i] * step[i] for i in range(3)]
    quadratic = scaled[0] * step[0] + scaled[1] * step[1] + scaled[2] * step[2] + 1e-12
    closest = -(scaled[0] * start[0] + scaled[1] * start[1] + scaled[2] * start[2]) / quadratic
    x, y, z = (start[i] + closest * step[i] for i in range(3))
    min_quadric = weight[0] * x * x + weight[1] * y * y + weight[2] * z * z
    half_chord = ((1 - min_quadric).clamp(min=0) / quadratic).sqrt()
    near, far = near.maximum(closest - half_chord), far.minimum(closest + half_chord)

    # A ray that enters a hole is tested once more, deeper inside. Foliage is sparser at its silhouette.
    porosity, is_foliage = shapes[p.POROSITY], shapes[p.IS_FOLIAGE]
    hole_threshold = torch.where(porosity > 0, porosity, -9.0) + is_foliage * 0.65 * min_quadric * min_quadric
    inner = near + (0.5 * (far - near)).clamp(max=0.7)
    outer_holes = _compute_hole_pattern(shapes, start, step, near)
    inner_holes = _compute_hole_pattern(shapes, start, step, inner)
    relief = is_foliage * (0.1 * (far - near)).clamp(max=0.12)
    inner_distance = torch.where(inner_holes > hole_threshold, inner, NO_HIT_M)
    outer_distance = near + relief * (2.6 - 2 * outer_holes)
    distance = torch.where(outer_holes > hole_threshold, outer_distance, inner_distance)
    hit = (near < far) & (near > 1e-3) & (porosity < 1)
    distance, candidate = torch.where(hit, distance, NO_HIT_M).min(dim=-1)
    return distance, candidate


@cache
def _compile_kernel(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _intersect_eagerly(shapes: Tensor, rays: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    bundles, size = rays.shape[1:3]
    if rays.device.type != "cpu":
        chunk = max(_EAGER_PAIR_COUNT["cuda"] // (size * shapes.shape[-1]), 1)
        parts = map(intersect_rays, shapes.split(chunk, 1), rays.split(chunk, 1))
        distances, indices = zip(*parts, strict=True)
        return torch.cat(distances), torch.cat(indices)
    # On the CPU, reading `counts` needs no synchronization, so bundles skip their unused candidates.
    distance, candidate = torch.empty(bundles, size), torch.empty(bundles, size, dtype=torch.long)
    counts, order = counts.sort(descending=True)
    processed = 0
    while processed < bundles:
        count = max(int(counts[processed]), 1)
        batch = order[processed : processed + max(_EAGER_PAIR_COUNT["cpu"] // (size * count), 1)]
        distance[batch], candidate[batch] = intersect_rays(shapes[..., :count][:, batch], rays[:, batch])
        processed += len(batch)
    return distance, candidate


def cast_rays(
    table: Tensor, origin: Tensor, direction: Tensor, compiled: bool = False, top_k: int = MAX_CANDIDATES
) -> tuple[Tensor, Tensor]:
    """Cast rays of (3, B, H, W) unit `direction` into a (columns, B, P) `table`. TILE_SIZE divides H and W.

    Each bundle tests its `top_k` nearest primitives, with torch.compile if `compiled`.
    Returns (B, H, W) distances (NO_HIT_M for none), and (B, H, W) indices into `table.flatten(1)`.
    """
    _, scene_count, height, width = direction.shape
    tiles = (scene_count, height // TILE_SIZE, width // TILE_SIZE)
    rays = torch.cat([origin.expand_as(direction), direction])
    rays = rays.view(6, *tiles[:2], TILE_SIZE, tiles[2], TILE_SIZE).transpose(3, 4)
    rays = rays.reshape(6, scene_count, -1, TILE_SIZE**2)
    mean_rays = rays.mean(-1, keepdim=True)
    mean_rays[3:] = normalize(mean_rays[3:])
    spread = (rays - mean_rays).square_().view(2, 3, *rays.shape[1:]).sum(1).amax(-1, keepdim=True).sqrt()

    geometry = table[p.GEOMETRY]
    compute_entry = _compile_kernel(compute_bundle_entry) if compiled else compute_bundle_entry
    entry = compute_entry(geometry[:, :, None], torch.cat([mean_rays, spread]))
    entry, selected = entry.topk(min(top_k, entry.shape[-1]), largest=False)
    scene_offsets = torch.arange(scene_count, device=table.device).view(-1, 1, 1) * table.shape[2]
    selected = (selected + scene_offsets).flatten(0, 1)
    shapes = geometry.flatten(1)[:, selected][:, :, None]
    rays = rays.view(6, -1, TILE_SIZE * TILE_SIZE, 1)
    if compiled:
        distance, candidate = _compile_kernel(intersect_rays)(shapes, rays)
    else:
        distance, candidate = _intersect_eagerly(shapes, rays, (entry < NO_HIT_M).sum(-1).flatten())

    def merge_tiles(values: Tensor) -> Tensor:
        return values.view(*tiles, TILE_SIZE, TILE_SIZE).transpose(2, 3).reshape(scene_count, height, width)

    return merge_tiles(distance), merge_tiles(selected.gather(1, candidate))
