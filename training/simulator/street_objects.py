"""Street objects. Each `add_*` function adds one object to `layout` per element of `pose`."""

from dataclasses import replace

import numpy as np

from depth_completion_ros.training.simulator import primitives as p
from depth_completion_ros.training.simulator import textures
from depth_completion_ros.training.simulator.layout import Layout, Material, ObjectRng, Param, Placement


def _sample_metal(rand: ObjectRng) -> Material:
    return Material(rand.color(0.03, 0.6, 0.12), grain=0.4, gloss=0.1, range_scale=rand(0.7, 1.3))


def sample_foliage(rand: ObjectRng) -> Material:
    red_gain = np.exp(rand.normal(0.2) + 0.7 * rand.bernoulli(0.12)) ** np.reshape([1, 0, 0], (3, 1, 1))
    color = rand.color(0.035, 0.2, 0.15, (0.72, 1, 0.36)) * red_gain
    return Material(
        color,
        color * rand(0.08, 0.4),
        rand.texture(textures.BLOTCHES, textures.NOISE),
        tile_m=rand.log_uniform(1.2, 4),
        grain=rand(1.2, 2.2),
        return_rate=rand(0.85, 1),
        range_scale=rand(0.75, 1.2),
        porosity=rand(0.2, 0.52),
        hole_pitch_m=rand.log_uniform(0.25, 0.8),
        is_foliage=1.0,
    )


def add_vehicles(layout: Layout, rand: ObjectRng, pose: Placement) -> None:
    """Add cars, vans and trucks. Dark paint has few LiDAR returns, and most glass is transparent."""
    kind = rand()
    is_van, is_truck = kind > 0.8, kind > 0.94
    length = rand(3.6, 4.8) + 0.7 * is_van + is_truck * rand(1, 5)
    width, belt_z = rand(1.65, 1.85) + 0.15 * is_van + 0.4 * is_truck, rand(0.85, 1.05) + 0.2 * is_van
    glass_height = rand(0.45, 0.58) + 0.25 * is_van
    color = rand.color(0.012, 0.85, rand.choice(0.04, 0.04, 0.15, 1.3))
    is_dark = color.max(0) < 0.05
    paint = Material(color, color * rand(0.6, 1), rand.texture(textures.COLLAGE), 9.0, 0.4, grain=0.08)
    paint = replace(paint, gloss=rand(0.4, 1), return_rate=np.where(is_dark, rand(0.1, 0.8), rand(0.8, 1)))
    paint = replace(paint, range_scale=np.where(is_dark, rand(0.3, 0.7), rand(0.7, 1.2)))
    gray_levels = rand.log_uniform(0.008, 0.05), rand.log_uniform(0.01, 0.2)
    glass = Material(*gray_levels, rand.texture(textures.COLLAGE))
    glass = replace(glass, gloss=rand(0.5, 1.6), return_rate=rand(0, 0.6), transparent=rand.bernoulli(0.55))
    rubber = Material(0.012, return_rate=0.75, range_scale=0.6)

    layout.add(pose, (length, width, belt_z - 0.2), paint, (0.5, 0.36, 0.42), (0, 0, 0.2))
    layout.add(pose, (0.85 * length, 0.85 * width, 0.2), rubber, offset=(0, 0, 0.13))
    cabin, shift = length * rand(0.6, 0.78), -length * rand(0.03, 0.1)
    cabin_size = (cabin, 0.88 * width, 2 * glass_height)
    layout.add(pose, cabin_size, glass, (0.9, 0.42, 0.5), (shift, 0, belt_z - glass_height - 0.02))
    roof_size = (0.66 * cabin, 0.82 * width, 0.2)
    layout.add(pose, roof_size, paint, (0.6, 0.5, 0.6), (shift, 0, belt_z + glass_height - 0.17))
    layout.add(pose, (0.3, 0.7 * width, 0.5 * glass_height), rubber, p.SOFT_BOX, (shift, 0, belt_z - 0.05))
    cargo = (0.72 * length, width, glass_height + 0.4 + is_truck * rand(0.6, 1.4))
    layout.add(pose.mask(is_van), cargo, paint, (0.35, 0.36, 0.36), (-0.135 * length, 0, belt_z - 0.3))
    lamp = Material(np.reshape([0.5, 0.015, 0.01], (3, 1, 1)), emission=rand(0, 0.4), range_scale=2.0)
    plate = Material(0.8, 0.05, textures.STRIPES + 6, 0.6, range_scale=2.0)
    layout.add(pose, (length + 0.02, 0.5, 0.11), plate, offset=(0, 0, 0.45))
    for side in (-1, 1):
        layout.add(pose, (0.64, width + 0.02, 0.64), rubber, p.CYLINDER_Y, (side * 0.31 * length, 0, 0))
        offset = (0.13 - length / 2, side * 0.34 * width, belt_z - 0.3)
        layout.add(pose, (0.3, 0.32, 0.15), lamp, p.ROUNDED_BOX, offset)
        for end in (-1, 1):
            offset = (shift + end * 0.33 * cabin, side * 0.395 * width, belt_z - 0.12)
            layout.add(pose, (0.16, 0.12, glass_height + 0.12), paint, p.BOX, offset, -end * 0.55, side * 0.2)


def add_people(layout: Layout, rand: ObjectRng, pose: Placement, cycling: Param) -> None:
    """Add pedestrians, or cyclists where `cycling` is true."""
    scale, stride, seat_z = rand(0.85, 1.1), rand(0, 0.35), 0.12 * cycling
    shirt = rand.material()
    trousers = Material(rand.color(0.015, 0.3), return_rate=rand(0.7, 1), range_scale=0.8)
    head = Material(rand.color(0.03, 0.45, 0.1, (1.3, 0.85, 0.65)))
    torso = (0.3 * scale, 0.46 * scale, 0.7 * scale)
    layout.add(pose, torso, shirt, p.SOFT_BOX, (0, 0, 0.8 * scale + seat_z), pitch=0.35 * cycling)
    layout.add(pose, (0.21, 0.18, 0.26), head, p.SPHERE, (0.18 * cycling, 0, 1.48 * scale + seat_z))
    frame = replace(_sample_metal(rand), porosity=0.65, hole_pitch_m=0.13)
    for side in (-1, 1):
        leg = (side * 0.4 * stride, side * 0.1, seat_z)
        layout.add(pose, (0.17, 0.17, 0.9 * scale), trousers, p.CYLINDER_Z, leg, pitch=-side * stride)
        arm = (0.2 * cycling, side * 0.26 * scale, 0.8 * scale + seat_z)
        layout.add(pose, (0.1, 0.1, 0.6), shirt, p.CYLINDER_Z, arm, pitch=side * stride - 0.6 * cycling)
        layout.add(pose.mask(cycling), (0.7, 0.06, 0.7), frame, p.CYLINDER_Y, (side * 0.55, 0, 0))


def add_poles(layout: Layout, rand: ObjectRng, pose: Placement) -> None:
    """Add bollards, signs, traffic lights and street lamps."""
    height, metal = rand.choice(0.9, 1.1, 2.6, 3, 3.5, 5, 8) * rand(0.85, 1.15), _sample_metal(rand)
    width = rand.log_uniform(0.05, 0.14) * (1 + 1.2 * (height > 4))
    layout.add(pose, (width, width, height + 0.5), metal, p.CYLINDER_Z, (0, 0, -0.5), roll=rand.normal(0.015))
    face = replace(
        rand.material(), pattern=rand.texture(textures.COLLAGE), tile_m=rand(1, 3), range_scale=2.0
    )
    face = replace(face, pattern_color=rand.color(0.2, 0.9, 1.0))
    size, is_round = rand.log_uniform(0.35, 1.1), rand.bernoulli(0.4)
    sign = pose.mask((height > 2) & rand.bernoulli(0.7)).move(turn=rand.normal(0.4))
    sign_height = size * np.where(is_round, 1, rand.log_uniform(0.5, 2))
    sign_size = (rand.choice(0.03, 0.03, 0.25), size, sign_height)
    layout.add(sign, sign_size, face, (0, is_round, is_round), (-0.1, 0, height.clip(max=3.3) - sign_height))
    arm_length = rand(1, 3)
    offset = (0, rand.sign() * arm_length / 2, height)
    layout.add(pose.mask(height > 4.5), (0.15, arm_length, 0.1), metal, offset=offset)


def add_chained_posts(layout: Layout, rand: ObjectRng, pose: Placement) -> None:
    """Add rows of bollards or masts along local x, with a chain, tape or wire that sags between them."""
    metal, is_mast = _sample_metal(rand), rand.bernoulli(0.15)
    span, height = rand(1.5, 3.5) * (1 + 3 * is_mast), rand(0.7, 1.2) * (1 + 3 * is_mast)
    width, thickness, sag = rand.log_uniform(0.06, 0.2), rand.log_uniform(0.02, 0.07), rand(0, 0.45)
    chain_pose = pose.mask(rand.bernoulli(0.7))
    segment_size = (span / 2 / np.cos(sag), thickness, thickness)
    for post in range(4):
        layout.add(pose, (width, width, height + 0.3), metal, p.CYLINDER_Z, ((post - 1.5) * span, 0, -0.3))
        for side in (-1, 1) if post else ():
            offset = ((post - 2 + side / 4) * span, 0, 0.9 * height - span / 4 * np.tan(sag))
            layout.add(chain_pose, segment_size, metal, offset=offset, pitch=-side * sag)


def add_barriers(layout: Layout, rand: ObjectRng, pose: Placement) -> None:
    """Add walls, picket fences, railings, guard rails and hedges, along local x."""
    kind, length, height = rand(), rand.log_uniform(3, 18), rand(0.7, 2.1)
    wall, rail, hedge = kind < 0.2, (kind > 0.55) & (kind < 0.75), kind >= 0.75
    material = rand.material()
    slats = replace(material, porosity=~wall * rand(0.3, 0.85), hole_pitch_m=rand.log_uniform(0.1, 0.45))
    size = (length, 0.03 + 0.25 * wall, height + 0.3)
    layout.add(pose.mask(~rail & ~hedge), size, slats, offset=(0, 0, -0.3))
    height = np.where(rail, rand(0.6, 1.1), height)
    posts = replace(material, porosity=0.94, hole_pitch_m=rand(1.2, 2.5))
    layout.add(pose.mask(~wall & ~hedge), (length, 0.08, height), posts)
    beam = rand.log_uniform(0.04, 0.06 + 0.3 * rail)
    layout.add(pose.mask(~wall & ~hedge), (length, 0.1, beam), material, offset=(0, 0, height - beam))
    leaves = replace(sample_foliage(rand), porosity=rand(0.1, 0.35))
    size = (length, rand(0.7, 1.6), 2 * height)
    layout.add(pose.mask(hedge), size, leaves, (0.2, 0.4, 0.7), (0, 0, -0.8 * height))


def add_trees(layout: Layout, rand: ObjectRng, pose: Placement) -> None:
    trunk, crown, diameter = rand(1.6, 4.5), rand.log_uniform(2.2, 8), rand.log_uniform(0.14, 0.7)
    bark = Material(rand.color(0.025, 0.2, 0.1, (1.15, 1, 0.8)), grain=1.6)
    trunk_size = (diameter, diameter, trunk + crown / 2 + 1)
    layout.add(pose, trunk_size, bark, p.CYLINDER_Z, (0, 0, -1), rand.normal(0.04), rand.normal(0.04))
    limb_roll = rand(0.3, 0.7) * rand.sign()
    limb = (0, -np.sin(limb_roll) * 0.3 * crown, 0.8 * trunk)
    layout.add(pose, (diameter / 2, diameter / 2, 0.6 * crown), bark, p.CYLINDER_Z, limb, roll=limb_roll)
    leaves = sample_foliage(rand)
    layout.add(pose, (0.8 * crown, 0.8 * crown, crown * rand(0.8, 1.5)), leaves, p.SPHERE, (0, 0, trunk))
    for _ in range(3):
        size = crown * rand(0.4, 0.7)
        offset = (rand.normal(0.25 * crown), rand.normal(0.25 * crown), trunk + crown * rand(-0.12, 0.5))
        layout.add(pose, (size, size, 0.8 * size), leaves, p.SPHERE, offset, pitch=rand.normal(0.4))


def add_bushes(layout: Layout, rand: ObjectRng, pose: Placement, size_m: Param) -> None:
    height = size_m * rand(0.6, 1.5)
    size = (size_m * rand(1, 2), size_m, height)
    layout.add(pose, size, sample_foliage(rand), p.SPHERE, (0, 0, -0.3 * height), pitch=rand.normal(0.2))


def add_buildings(layout: Layout, rand: ObjectRng, pose: Placement, length: Param, side: Param) -> None:
    """Add buildings with a facade of `length` m along local x, extending to `side` (1 left, -1 right)."""
    height, depth = rand.log_uniform(3, 18), rand(7, 14)
    plaster = rand.color(0.12, 0.8, 0.22, (1.08, 1, 0.88))
    patterns = (textures.WINDOWS,) * 4 + (textures.BRICKS, textures.COLLAGE)
    facade = Material(plaster, rand.color(0.01, 0.1, 0.2), rand.texture(*patterns), rand(6, 11))
    facade = replace(facade, grain=rand(0.1, 0.7), return_rate=rand(0.9, 1))
    layout.add(pose, (length, depth, height + 3), facade, offset=(0, side * depth / 2, -3))
    tiles = Material(rand.color(0.04, 0.22, 0.2, (1.4, 0.85, 0.7)), 0.03, rand.texture(textures.BRICKS), 4.0)
    roof = (length - 0.1, 0.71 * depth, 0.71 * depth)
    pitched = pose.mask((height > 0.5 * depth) & rand.bernoulli(0.7))
    layout.add(pitched, roof, tiles, offset=(0, side * depth / 2, height - roof[2] / 2), roll=np.pi / 4)
    for _ in range(2):
        bay_length, bay_depth = rand.log_uniform(0.4, 5), rand.log_uniform(0.3, 3)
        bay = (bay_length, bay_depth, rand.log_uniform(0.2, 1.0) * height.clip(max=7))
        offset = (rand(-0.45, 0.45) * length, 0, rand.choice(0, 0, 2.4))
        material = replace(facade, color=plaster * rand(0.5, 1.1), pattern=rand.texture(*patterns))
        layout.add(pose.mask(rand.bernoulli(0.55)), bay, material, offset=offset)


def add_clutter(layout: Layout, rand: ObjectRng, pose: Placement) -> None:
    """Add generic objects that stand for bins, boards, kiosks and awnings."""
    size = (rand.log_uniform(0.08, 2.5), rand.log_uniform(0.2, 2.5), rand.log_uniform(0.3, 2.8))
    roundness, clearance = rand.choice(0, 0, 0.45, 0.62, 1), rand.bernoulli(0.25) * rand(0.5, 2.4)
    material = replace(rand.material(), porosity=rand.bernoulli(0.2) * rand(0.3, 0.7))
    material = replace(material, hole_pitch_m=rand.log_uniform(0.1, 0.6))
    material = replace(material, return_rate=np.where(rand.bernoulli(0.1), rand(0, 0.5), 1))
    shape = (roundness, roundness, roundness * rand.bernoulli(0.5))
    pitch = rand.normal(0.3) * rand.bernoulli(0.2)
    layout.add(pose, size, material, shape, (0, 0, clearance - 0.05), pitch)
    layout.add(pose.mask(clearance > 0), (0.07, 0.07, clearance + 0.2), _sample_metal(rand), p.CYLINDER_Z)
