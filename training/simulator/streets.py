"""Random street scenes: an urban, suburban or rural road along +x, with the camera's lane at y = 0."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from depth_completion_ros.training.simulator import street_objects as objects
from depth_completion_ros.training.simulator.layout import Layout, Material, ObjectRng, Param, Placement
from depth_completion_ros.training.simulator.primitives import SPHERE
from depth_completion_ros.training.simulator.textures import BLOTCHES, BRICKS, COLLAGE, NOISE, STRIPES

_SEGMENTS_M = (-20, 10, 20, 30, 45, 65, 90, 140)
_SLOPE_START_M = 20.0


class StreetLayout(Layout):
    """One random street per scene. A `drivable` street is flat and straight, with an empty ego lane."""

    def __init__(self, rng: np.random.Generator, scene_count: int, drivable: bool = False) -> None:
        super().__init__(rng, scene_count)
        self.drivable = drivable
        rand = self.make_rng()
        self.curvature = (not drivable) * rand.bernoulli(0.5) * rand.normal(0.006)
        self.grade = (not drivable) * rand.bernoulli(0.7) * rand.normal(0.018)
        self.left_m, self.right_m = rand.log_uniform(3.5, 14), rand.log_uniform(2, 7)
        self.urbanity = rand.choice(0, 0.1, 0.5, 0.9, 1, 1)
        self.vegetation, self.traffic = rand(0.15, 1), rand(0.15, 1)
        self.off_road = (not drivable) & (self.urbanity == 0) & rand.bernoulli(0.5)
        self.curb_m, self.sidewalk_m = rand(0.02, 0.16), rand.log_uniform(1.2, 6)
        self.setback_m = rand.log_uniform(0.3, 16)
        if drivable:
            self.left_m, self.right_m = np.reshape([7.2, 4.2], (2, 1, 1))
            self.sidewalk_m = self.setback_m = np.full((1, 1), 3.0)
            self.urbanity, self.vegetation, self.traffic = np.reshape([0.9, 0.6, 0.75], (3, 1, 1))
        self._add_ground()
        self._add_buildings()
        self._add_traffic()
        self._add_street_furniture()
        self._add_plants()
        self._add_road_markings()

    def _place_on_road(self, x: Param, left: Param, present: Param = True, turn: Param = 0) -> Placement:
        curve_m = np.maximum(x - _SEGMENTS_M[1], 0)
        yaw = np.arctan(self.curvature * curve_m)
        pose = Placement(x, self.curvature * curve_m**2 / 2, 0.0, yaw, present).move(left=left, turn=turn)
        return replace(pose, z=self.grade * np.maximum(pose.x - _SLOPE_START_M, 0))

    def _place_at_curb(
        self, x: Param, side: Param, gap_m: Param, present: Param, turn: Param = 0
    ) -> Placement:
        """Return a pose `gap_m` past the curb on the left (`side` 1) or right (-1)."""
        edge = np.where(side > 0, self.left_m, self.right_m)
        return self._place_on_road(x, side * (edge + gap_m), present, turn)

    def _sample_roadside(
        self, rand: ObjectRng, density: Param, near_m: Param, far_m: Param, turn: Param = 0
    ) -> Placement:
        """Sample roadside poses, biased toward the camera, where objects cover more pixels."""
        along = 3 + 90 * rand() ** 1.6
        side, gap_m = rand.sign(), rand.log_uniform(near_m, far_m)
        return self._place_at_curb(along, side, gap_m, rand.bernoulli(density), turn)

    def _sample_grass(self, rand: ObjectRng) -> Material:
        color = rand.color(0.06, 0.2, 0.2, (0.8, 1, 0.38))
        soil = rand.color(0.05, 0.25, 0.1, (1.15, 1, 0.65))
        pattern, tile_m = rand.texture(NOISE, BLOTCHES), rand.log_uniform(3, 20)
        return Material(color, soil, pattern, tile_m, grain=rand(0.7, 1.6), range_scale=rand(0.55, 1))

    def _add_ground(self) -> None:
        rand = self.make_rng()
        color, grass = rand.color(0.07, 0.3, 0.05), self._sample_grass(rand)
        pattern = rand.texture(NOISE, NOISE, BLOTCHES, COLLAGE)
        road = Material(color, color * rand(0.6, 1), pattern, rand.log_uniform(4, 25), grain=rand(0.15, 0.6))
        road = replace(road, color=np.where(self.off_road, grass.color, color), gloss=0.3 * rand() ** 3)
        road = replace(road, range_scale=rand(0.4, 0.95), grain=road.grain + self.off_road)
        self.add(Placement(_SLOPE_START_M - 100), (200.1, 600, 1), road, offset=(0, 0, -1))
        slope = Placement(_SLOPE_START_M + 200, 0, 200 * self.grade - 1)
        self.add(slope, (400.4, 600, 1), road, pitch=-np.arctan(self.grade))

        bounds = np.array(list(pairwise(_SEGMENTS_M))).T[:, None]
        along, length = bounds.mean(0), bounds[1] - bounds[0] + 1
        pitch = -self.grade * (along > _SLOPE_START_M)
        for side in (-1, 1):
            color = rand.color(0.1, 0.4, 0.1)
            pattern, range_scale = rand.texture(BRICKS, NOISE), road.range_scale + 0.1
            slabs = Material(color, color * rand(0.4, 0.9), pattern, rand(2, 5), range_scale=range_scale)
            has_sidewalk = ~self.off_road & (self.drivable | self.make_rng(along.size).bernoulli(0.85))
            sidewalk = self._place_at_curb(along, side, self.sidewalk_m / 2, has_sidewalk)
            offset = (0, 0, self.curb_m - 1)
            self.add(sidewalk, (length, self.sidewalk_m, 1), slabs, offset=offset, pitch=pitch)
            bank_angle = rand.bernoulli(0.6 * (1 - self.urbanity)) * rand.log_uniform(0.02, 0.45)
            has_verge = rand.bernoulli(1.3 - self.urbanity)
            verge = self._place_at_curb(along, side, self.sidewalk_m + 15 * np.cos(bank_angle), has_verge)
            offset = (0, 0, 15 * np.sin(bank_angle) + self.curb_m - 1.02)
            self.add(verge, (length * 1.3, 30, 1), grass, offset=offset, pitch=pitch, roll=side * bank_angle)
        rand = self.make_rng(8)
        mounds = self._place_on_road(rand(12, 70), rand.normal(14), self.off_road, rand(0, 3))
        self.add(mounds, (rand(5, 16), rand(4, 12), 2), grass, SPHERE, (0, 0, rand(-1.85, -1.3)))

    def _add_buildings(self) -> None:
        rand = self.make_rng(7)
        for side in (-1, 1):
            length = rand(9, 24)
            along = np.cumsum(length + rand.bernoulli(0.45) * rand(2, 12), axis=1) - length / 2 - 8
            gap_m = self.sidewalk_m + self.setback_m * self.make_rng()(0.3, 1.5) + rand(0, 2) ** 2
            pose = self._place_at_curb(along, side, gap_m, rand.bernoulli(self.urbanity), rand.normal(0.03))
            objects.add_buildings(self, rand, pose, length, side)
        # Buildings that face the camera end the view, as at a junction or a square.
        rand = self.make_rng(6)
        distance = self.make_rng().log_uniform(*((110, 130) if self.drivable else (25, 130))) * rand(1, 1.5)
        left = (rand.indices - 2.5) * 22 + rand.normal(6)
        present = rand.bernoulli(0.15 + 0.65 * self.urbanity)
        pose = self._place_on_road(distance, left, present, np.pi / 2 + rand.normal(0.25))
        objects.add_buildings(self, rand, pose, rand(12, 28), -1)

    def _add_traffic(self) -> None:
        rand = self.make_rng(7)
        for side in (-1, 1):
            row_rand = self.make_rng()
            parking_yaw = row_rand.bernoulli(0.2) * (not self.drivable) * row_rand(0.7, 1.6)
            start = row_rand(0, 12)
            spacing = rand(5.2, 7) - 2 * parking_yaw + rand.bernoulli(0.25) * rand(0, 14)
            along = start + np.cumsum(spacing, axis=1) - 3
            parked = rand.bernoulli(self.traffic)
            parked &= self.drivable | row_rand.bernoulli(0.25 + 0.5 * self.urbanity)
            edge = self.left_m if side > 0 else self.right_m
            gap_m = np.maximum(-1, 2.2 + 1.5 * parking_yaw - edge) + rand.normal(0.15)
            turn = parking_yaw + rand.normal(0.04) + np.pi * (side > 0)
            objects.add_vehicles(self, rand, self._place_at_curb(along, side, gap_m, parked, turn))
        rand = self.make_rng(5)
        left = rand(1 - self.right_m, self.left_m - 1) + rand.bernoulli(0.25) * rand.normal(10)
        turn = np.where(rand.bernoulli(0.25), rand(0, 6.3), np.pi * (left > 2) + rand.normal(0.05))
        along = (1 + rand.indices) * rand(8, 16)
        if self.drivable:
            along, left, turn = along + 12, 3.4, np.pi
        pose = self._place_on_road(along, left, rand.bernoulli(0.7 * self.traffic), turn)
        objects.add_vehicles(self, rand, replace(pose, speed=rand(0, 12)))

        rand = self.make_rng(9)
        cycling = rand.bernoulli(0.3)
        density = self.traffic * (0.2 + 0.6 * self.urbanity)
        pose = self._sample_roadside(rand, density, 0.3, 5, rand(0, 6.3) * ~cycling)
        crossing = self._place_on_road(rand.log_uniform(6, 45), rand.normal(3), pose.present, pose.yaw)
        in_road = (not self.drivable) & rand.bernoulli(0.3)
        x, y, z = (np.where(in_road, getattr(crossing, axis), getattr(pose, axis)) for axis in "xyz")
        objects.add_people(self, rand, Placement(x, y, z, pose.yaw, pose.present, 1.5 + 3 * cycling), cycling)

    def _add_street_furniture(self) -> None:
        rand = self.make_rng(22)
        objects.add_poles(self, rand, self._sample_roadside(rand, 0.25 + 0.6 * self.traffic, 0.2, 9))
        rand = self.make_rng(10)
        turn = rand.bernoulli(0.2 * (not self.drivable)) * rand(0, 3)
        near_m, far_m = 0.6 * self.sidewalk_m + 2 * turn, self.sidewalk_m + 7
        pose = self._sample_roadside(rand, self.make_rng()(0.1, 0.9), near_m, far_m, turn)
        objects.add_barriers(self, rand, pose)
        rand = self.make_rng(22)
        density = self.traffic * (0.2 + 0.8 * self.urbanity)
        pose = self._sample_roadside(rand, density, 0.8, 14, rand(0, 3) * rand.bernoulli(0.5))
        objects.add_clutter(self, rand, pose)
        if not self.drivable:
            rand = self.make_rng(4)
            pose = self._sample_roadside(rand, density + 0.15, 0.1, 4, rand.bernoulli(0.5) * rand(0, 3))
            objects.add_chained_posts(self, rand, pose)
            self._add_painted_wall()

    def _add_painted_wall(self) -> None:
        """Add to 10% of scenes a planar wall with high-contrast texture, to penalize texture copying."""
        rand = self.make_rng()
        pattern = rand.texture(STRIPES, STRIPES, STRIPES, COLLAGE)
        spread = rand.choice(0, 0.3, 1)
        colors = rand.color(0.2, 0.9, spread), rand.color(0.005, 0.2, spread)
        angle = np.where(rand.bernoulli(0.5), rand(0, np.pi), rand.choice(0, np.pi / 2))
        tile_m = rand.log_uniform(0.5, 12)
        paint = Material(*colors, pattern, tile_m, angle=angle, grain=rand.choice(0, 0, 0.3))
        distance, yaw = rand.log_uniform(4, 25), rand.bernoulli(0.6) * rand(-0.8, 0.8)
        self.add(Placement(distance, 0, -2, yaw, rand.bernoulli(0.1)), (0.3, 80, 30), paint)

    def _add_plants(self) -> None:
        rand = self.make_rng(22)
        pose = self._sample_roadside(rand, self.vegetation * (1 - 0.4 * self.urbanity), 1, 28, rand(0, 6))
        objects.add_trees(self, rand, pose)
        rand = self.make_rng(26)
        size = rand.log_uniform(0.6, 5 - 2.5 * self.urbanity)
        density = self.vegetation * (1 - 0.5 * self.urbanity)
        pose = self._sample_roadside(rand, density, size + 0.3, 25, rand.normal(0.3))
        objects.add_bushes(self, rand, pose, size)
        rand = self.make_rng(16)
        weeds = self._place_on_road(rand.log_uniform(5, 40), rand.normal(6), self.off_road, rand(0, 3))
        objects.add_bushes(self, rand, weeds, rand.log_uniform(0.25, 1.3))
        rand = self.make_rng(8)
        meadow = objects.sample_foliage(rand)
        meadow = replace(meadow, hole_pitch_m=rand.log_uniform(0.15, 0.5), porosity=rand(0.4, 0.7))
        width = rand(2, 8)
        gap_m = np.where(self.off_road, rand(-6, 6), width / 2 + self.sidewalk_m + rand(0, 4))
        along = rand.log_uniform(6, 45)
        pose = self._place_at_curb(along, rand.sign(), gap_m, rand.bernoulli(0.7 * (1 - self.urbanity)))
        self.add(pose, (rand(4, 14), width, rand.log_uniform(0.3, 1.2)), meadow, (0.7, 0.7, 0), (0, 0, -0.1))
        # A forest occludes the horizon.
        bearing = (rand.indices - 7.5) * 0.17 + rand.normal(0.05)
        distance = self.make_rng().log_uniform(45, 150) * rand(1, 1.5) + 90 * self.drivable
        x, y = distance * np.cos(bearing), distance * np.sin(bearing)
        woods = Placement(x, y, self.grade * x, bearing + np.pi / 2, rand.bernoulli(0.4 + self.vegetation))
        leaves = objects.sample_foliage(rand)
        leaves = replace(leaves, hole_pitch_m=rand(1, 2.5), tile_m=rand(6, 14), porosity=0.2)
        self.add(woods, (0.3 * distance, 12, rand(12, 30)), leaves, SPHERE, (0, 0, -5))

    def _add_road_markings(self) -> None:
        """Add lane lines, crosswalks and patches, which have image edges but no depth edges."""
        scene_rand = self.make_rng()
        white = Material(scene_rand(0.45, 0.85), grain=0.5, range_scale=0.9)
        along = np.arange(0, 70, 10)[None] + 5.0
        pitch = -self.grade * (along > _SLOPE_START_M)
        for left in (scene_rand(1.5, 2), 0.3 - self.right_m, scene_rand(4.8, 5.4)):
            is_marked = ~self.off_road & (self.drivable | scene_rand.bernoulli(0.55))
            size = (scene_rand.choice(3, 5, 10), scene_rand(0.1, 0.25), 0.01)
            pose = self._place_on_road(along, left, is_marked)
            self.add(pose, size, white, offset=(0, 0, -0.006), pitch=pitch)
        rand = self.make_rng(5)
        along = rand.log_uniform(6, 45)
        painted = rand.bernoulli(0.6)
        color = np.where(painted, white.color, rand.color(0.04, 0.3, 0.3))
        patch = Material(color, grain=0.5, range_scale=0.9, porosity=0.5 * painted, hole_pitch_m=rand(0.8, 2))
        left, present = rand.normal(4), ~self.off_road & rand.bernoulli(0.35)
        pose = self._place_on_road(along, left, present, rand.choice(0, 1.57, 1.57, 0.5))
        slope = self.grade * (along > _SLOPE_START_M)
        tilt = {"pitch": -slope * np.cos(pose.yaw), "roll": -slope * np.sin(pose.yaw)}
        self.add(pose, (rand(1, 9), rand.log_uniform(0.15, 3), 0.01), patch, offset=(0, 0, -0.005), **tilt)
