"""Vectorized construction of scene tables. Every parameter is a scalar or a (scenes, objects) array."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from depth_completion_ros.training.simulator import primitives as p
from depth_completion_ros.training.simulator import textures
from depth_completion_ros.training.simulator.textures import BLOTCHES, BRICKS, COLLAGE, NOISE, STRIPES

Param = Any  # a scalar, or an array that broadcasts to (scenes, objects)


@dataclass
class Placement:
    """The world position (m), yaw (rad), presence mask and forward speed (m/s) of objects."""

    x: Param = 0.0
    y: Param = 0.0
    z: Param = 0.0
    yaw: Param = 0.0
    present: Param = True
    speed: Param = 0.0

    def move(self, forward: Param = 0, left: Param = 0, up: Param = 0, turn: Param = 0) -> "Placement":
        """Return a copy translated along its local axes in m, then rotated by `turn` in rad."""
        cos, sin = np.cos(self.yaw), np.sin(self.yaw)
        x, y = self.x + cos * forward - sin * left, self.y + sin * forward + cos * left
        return Placement(x, y, self.z + up, self.yaw + turn, self.present, self.speed)

    def mask(self, condition: Param) -> "Placement":
        """Return a copy that is present only where `condition` is true."""
        return replace(self, present=self.present & condition)


@dataclass
class Material:
    """Surface properties for the camera and the LiDAR. `primitives` defines the matching table columns."""

    color: Param  # linear RGB albedo as (3, scenes, objects), or a gray level without the first axis
    pattern_color: Param = None
    pattern: Param = NOISE
    tile_m: Param = 2.0
    stretch: Param = 1.0
    angle: Param = 0.0
    grain: Param = 0.3
    gloss: Param = 0.0
    emission: Param = 0.0
    return_rate: Param = 1.0
    range_scale: Param = 1.2
    transparent: Param = 0.0
    porosity: Param = 0.0
    hole_pitch_m: Param = 1.0
    is_foliage: Param = 0.0


class ObjectRng:
    """Samples (scene_count, object_count) arrays. As in NumPy, methods are named after their distribution."""

    def __init__(self, rng: np.random.Generator, scene_count: int, object_count: int) -> None:
        self.rng = rng
        self.shape = scene_count, object_count
        self.indices = np.arange(object_count)[None]

    def __call__(self, low: Param = 0.0, high: Param = 1.0) -> np.ndarray:
        """Sample uniformly from [`low`, `high`)."""
        return low + (high - low) * self.rng.random(self.shape)

    def log_uniform(self, low: Param, high: Param) -> np.ndarray:
        return np.exp(self(np.log(low), np.log(high)))

    def normal(self, sigma: Param) -> np.ndarray:
        return sigma * self.rng.standard_normal(self.shape)

    def bernoulli(self, probability: Param) -> np.ndarray:
        return self() < probability

    def sign(self) -> np.ndarray:
        return np.where(self.bernoulli(0.5), 1.0, -1.0)

    def choice(self, *options: float) -> np.ndarray:
        return np.array(options)[self.rng.integers(len(options), size=self.shape)]

    def texture(self, *kinds: int) -> np.ndarray:
        """Sample texture indices: a random variant of one of `kinds`."""
        return self.choice(*kinds) + self.rng.integers(textures.VARIANT_COUNT, size=self.shape)

    def color(self, low: float, high: float, spread: Param = 0.3, tint: tuple = (1, 1, 1)) -> np.ndarray:
        """Sample (3, ...) albedos with brightness in [`low`, `high`] and mostly red-blue hue `spread`."""
        red_shift, green_shift = self.normal(spread), self.normal(0.35 * spread)
        hue = np.exp([red_shift, green_shift, -red_shift]) * np.reshape(tint, (3, 1, 1))
        return (self.log_uniform(low, high) * hue).clip(0.004, 0.92)

    def material(self) -> Material:
        """Sample a generic artificial surface with random colors, texture and gloss."""
        color = self.color(0.03, 0.8, self.choice(0.08, 0.25, 0.5, 1.1))
        pattern_color = np.where(self.bernoulli(0.4), self.color(0.02, 0.9, 0.6), color * self(0.55, 1.1))
        pattern = self.texture(NOISE, BLOTCHES, STRIPES, BRICKS, COLLAGE)
        tile_m, angle = self.log_uniform(0.5, 4), self.choice(0, 0, 0, np.pi / 2, np.pi / 2, 0.8)
        return Material(color, pattern_color, pattern, tile_m, 1.0, angle, self(0.05, 0.6), gloss=self() ** 4)


class Layout:
    """Accumulates the primitives of `scene_count` scenes."""

    def __init__(self, rng: np.random.Generator, scene_count: int) -> None:
        self.rng = rng
        self.scene_count = scene_count
        self._blocks: list[np.ndarray] = []

    def make_rng(self, object_count: int = 1) -> ObjectRng:
        return ObjectRng(self.rng, self.scene_count, object_count)

    def add(
        self,
        pose: Placement,
        size: tuple[Param, Param, Param],
        material: Material,
        shape: tuple[Param, Param, Param] = p.BOX,
        offset: tuple[Param, Param, Param] = (0.0, 0.0, 0.0),
        pitch: Param = 0.0,
        roll: Param = 0.0,
    ) -> None:
        """Add a primitive of `size` whose base center is `offset` (forward, left, up) from `pose`, in m."""
        m, center = material, pose.move(offset[0], offset[1], offset[2] + size[2] / 2)
        colors = m.color, m.color if m.pattern_color is None else m.pattern_color
        # Until `build_table`, the AXES columns store the Euler angles and the presence mask.
        values = [center.x, center.y, center.z, pose.yaw, pitch, roll, pose.present, 0, 0, 0, 0, 0]
        values += [*size, *shape, 1 / m.hole_pitch_m, m.porosity, m.is_foliage]
        values += [channel for color in colors for channel in np.ones((3, 1, 1)) * color]
        values += [m.pattern, 1 / m.tile_m, 1 / (m.tile_m * m.stretch), m.angle, m.grain, m.gloss, m.emission]
        values += [m.return_rate, m.range_scale, m.transparent, pose.speed, 0]
        object_count = max(v.shape[-1] for v in values if isinstance(v, np.ndarray) and v.ndim)
        block = np.empty((p.COLUMN_COUNT, self.scene_count, object_count), np.float32)
        for column, value in enumerate(values):
            block[column] = value
        self._blocks.append(block)

    def build_table(self, capacity: int | None = None) -> np.ndarray:
        """Return the (COLUMN_COUNT, scenes, `capacity`) table.

        On overflow, the primitives added last are dropped. Unused entries have porosity 1.
        """
        primitives = np.concatenate(self._blocks, axis=2)
        present = primitives[p.AXES][3] > 0
        capacity = capacity or int(present.sum(1).max())
        order = np.argsort(~present, axis=1, kind="stable")[:, np.arange(capacity) % primitives.shape[2]]
        order += np.arange(self.scene_count)[:, None] * primitives.shape[2]
        table = primitives.reshape(p.COLUMN_COUNT, -1).take(order, axis=1)
        yaw, pitch, roll = table[p.AXES][:3].copy()
        table[p.POROSITY][np.arange(capacity) >= present.sum(1, keepdims=True)] = 1
        table[p.HALF_SIZE] = np.maximum(table[p.HALF_SIZE] / 2, 1e-3)
        table[p.VELOCITY] = table[p.VELOCITY][0] * np.array([np.cos(yaw), np.sin(yaw)])
        axes = p.compute_rotation(yaw, pitch, roll).swapaxes(0, 1) / table[p.HALF_SIZE][:, None]
        table[p.AXES] = axes.reshape(9, self.scene_count, capacity)
        return table
