"""Random indoor scenes. The camera stands near the origin and looks roughly along +x."""

from dataclasses import replace

import numpy as np

from depth_completion_ros.training.simulator.layout import Layout, Material, ObjectRng, Param, Placement
from depth_completion_ros.training.simulator.primitives import CYLINDER_Z, ROUNDED_BOX, SOFT_BOX, SPHERE
from depth_completion_ros.training.simulator.street_objects import add_people, sample_foliage
from depth_completion_ros.training.simulator.textures import BRICKS, NOISE, STRIPES, WINDOWS

_CORNERS = ((-1, -1), (-1, 1), (1, -1), (1, 1))


def _sample_wood(rand: ObjectRng) -> Material:
    timber = rand.color(0.04, 0.45, 0.15, (1.35, 0.8, 0.45))
    color = np.where(rand.bernoulli(0.55), timber, rand.color(0.02, 0.85, 0.1))
    pattern, stretch = rand.texture(NOISE), rand.log_uniform(0.1, 6)
    return Material(color, color * rand(0.5, 1), pattern, 1.0, stretch, grain=0.15, gloss=rand(0, 0.4))


class RoomLayout(Layout):
    """One random furnished room per scene, with a doorway to a second room."""

    def __init__(self, rng: np.random.Generator, scene_count: int) -> None:
        super().__init__(rng, scene_count)
        rand = self.make_rng()
        self.front_m = rand.log_uniform(2.6, 8)
        self.left_m, self.right_m = rand.log_uniform(1.2, 4.5), rand.log_uniform(1.2, 4.5)
        self.height_m, self.density = rand(2.4, 3.2), rand(0.6, 1.2)
        self._add_shell()
        self._add_decorations()
        self._add_cabinets()
        self._add_tables()
        self._add_chairs()
        self._add_beds_and_sofas()
        self._add_shelves()
        self._add_floor_objects()

    def _place_at_wall(self, rand: ObjectRng, fraction: Param, depth_m: Param) -> Placement:
        """Sample poses against the front and side walls, facing into the room."""
        wall, along = rand.choice(0, 0, 1, -1), rand(0.8, self.front_m)
        x = np.where(wall == 0, self.front_m, along)
        side_y = np.where(wall > 0, self.left_m, -self.right_m)
        y = np.where(wall == 0, rand(-self.right_m, self.left_m), side_y)
        present = rand.bernoulli(fraction * self.density)
        pose = Placement(x, y, 0.0, np.pi + wall * np.pi / 2, present).move(depth_m / 2)
        return pose.mask(np.hypot(pose.x, pose.y) > 1.3)

    def _place_on_floor(self, rand: ObjectRng, fraction: Param) -> Placement:
        x, y = rand(0.6, self.front_m - 0.3), rand(0.3 - self.right_m, self.left_m - 0.3)
        yaw = rand.choice(0, 1, 2, 3) * np.pi / 2 + rand.bernoulli(0.4) * rand.normal(0.5)
        return Placement(x, y, 0.0, yaw, rand.bernoulli(fraction * self.density) & (np.hypot(x, y) > 1.2))

    def _add_shell(self) -> None:
        rand = self.make_rng()
        color = rand.color(0.35, 0.85, 0.15, (1.05, 1, 0.88))
        plaster = Material(color, color * rand(0.8, 1), rand.texture(NOISE), 6.0, grain=0.06)
        has_wallpaper = rand.bernoulli(0.15)
        wallpaper = replace(rand.material(), gloss=0.0)
        wallpaper.color = np.where(has_wallpaper, wallpaper.color, color)
        wallpaper.pattern_color = np.where(has_wallpaper, wallpaper.pattern_color, color)
        floor = replace(_sample_wood(rand), pattern=rand.texture(NOISE, BRICKS, STRIPES))
        floor = replace(floor, tile_m=rand(1, 4), grain=rand(0.1, 0.7))
        self.add(Placement(), (40, 40, 1), floor, offset=(0, 0, -1))
        ceiling = replace(plaster, pattern=rand.texture(NOISE, BRICKS), emission=0.15)
        self.add(Placement(z=self.height_m), (40, 40, 1), ceiling)
        far_wall_m = self.front_m + rand(1.2, 5)
        self.add(Placement(far_wall_m), (0.1, 40, 4), replace(plaster, color=rand.color(0.1, 0.8)))
        self.add(Placement(-2.0), (0.1, 40, 4), plaster)
        self.add(Placement(y=self.left_m + 0.05), (40, 0.1, 4), wallpaper)
        self.add(Placement(y=-self.right_m - 0.05), (40, 0.1, 4), plaster)

        gap_m = rand.bernoulli(0.6) * rand.choice(0.8, 0.9, 1, 1.6, 2.4)
        door = Placement(self.front_m + 0.06, rand(-self.right_m, self.left_m))
        trim = _sample_wood(rand)
        for side in (-1, 1):
            self.add(door, (0.12, 12, 4), plaster, offset=(0, side * (6 + gap_m / 2 - 0.001), 0))
            self.add(door.mask(gap_m > 0), (0.16, 0.08, 2.05), trim, offset=(0, side * gap_m / 2, 0))
            self.add(door, (0.15, 12, 0.1), trim, offset=(0, side * (6 + gap_m / 2), 0))
        self.add(door, (0.12, gap_m, 2), plaster, offset=(0, 0, 2.05))
        door_leaf = door.mask((gap_m > 0) & rand.bernoulli(0.6)).move(left=gap_m / 2, turn=rand(0, 3.3))
        self.add(door_leaf, (0.8, 0.04, 2), trim, offset=(0.4, 0, 0))
        rand = self.make_rng(2)
        depth = rand.log_uniform(0.2, 1.5)
        self.add(self._place_at_wall(rand, 0.45, depth), (depth, rand.log_uniform(0.15, 1.5), 4), plaster)
        rand = self.make_rng(4)
        pose = Placement(rand(self.front_m + 0.7, far_wall_m), door.y + rand.normal(1.2), present=gap_m > 0)
        self.add(pose, (rand(0.3, 0.9), rand(0.3, 1.2), rand(0.4, 2)), rand.material())

    def _add_decorations(self) -> None:
        """Add pictures, windows, curtains and rugs, which have image edges but almost no depth edges."""
        rand = self.make_rng(14)
        depth, window = rand.log_uniform(0.004, 0.08), rand.bernoulli(0.15)
        decal = replace(rand.material(), pattern_color=rand.color(0.05, 0.9, 0.5))
        decal = replace(decal, emission=window * rand(1, 8))
        size = (depth, rand.log_uniform(0.2, 1.6), rand.log_uniform(0.2, 1.3))
        self.add(self._place_at_wall(rand, 0.9, depth), size, decal, offset=(0, 0, rand(0.8, 1.7)))
        rand = self.make_rng(2)
        folds = replace(rand.material(), pattern=STRIPES + 6, angle=0.0)
        pose = self._place_at_wall(rand, 0.3, 0.15)
        self.add(pose, (0.15, rand(0.4, 1.5), 2.1), folds, ROUNDED_BOX, (0, 0, 0.2))
        self.add(self._place_on_floor(rand, 0.4), (rand(0.6, 2.5), rand(0.6, 2), 0.008), rand.material())

    def _add_small_objects(
        self, rand: ObjectRng, top: Placement, depth: Param, width: Param, count: int
    ) -> None:
        """Add `count` small objects on a surface of `depth` by `width` meters at `top`."""
        for _ in range(count):
            pose = top.mask(rand.bernoulli(0.8 * self.density))
            pose = pose.move(rand(-0.4, 0.4) * depth, rand(-0.45, 0.45) * width, turn=rand.normal(0.5))
            roundness = rand.choice(0, 0, 0.5, 1)
            size = (rand.log_uniform(0.04, 0.35), rand.log_uniform(0.06, 0.5), rand.log_uniform(0.03, 0.55))
            self.add(pose, size, rand.material(), (roundness, roundness, roundness * rand.bernoulli(0.4)))

    def _add_cabinets(self) -> None:
        rand = self.make_rng(7)
        depth, width = rand(0.35, 0.7), rand.log_uniform(0.45, 2.6)
        height = rand.choice(0.55, 0.8, 0.9, 0.9, 1.3, 1.9)
        pose, wood = self._place_at_wall(rand, 0.8, depth), _sample_wood(rand)
        fronts = replace(wood, pattern=rand.texture(BRICKS, WINDOWS), tile_m=rand(1.2, 4), stretch=1.0)
        self.add(pose, (depth, width, height), fronts)
        self.add(pose, (depth + 0.05, width + 0.04, 0.04), _sample_wood(rand), offset=(0, 0, height))
        wall_cabinet = pose.mask((height < 1) & rand.bernoulli(0.35))
        self.add(wall_cabinet, (0.35, width, 0.75), fronts, offset=(0.17 - depth / 2, 0, 1.45))
        self._add_small_objects(rand, pose.move(up=height + 0.04), depth, width, 6)

    def _add_legs(self, pose: Placement, depth: Param, width: Param, size: tuple, material: Material) -> None:
        for forward, left in _CORNERS:
            self.add(pose, size, material, offset=(forward * 0.44 * depth, left * 0.44 * width, 0))

    def _add_tables(self) -> None:
        rand = self.make_rng(5)
        depth, width, height = rand(0.5, 1.1), rand(0.6, 2), rand.choice(0.45, 0.73, 0.76, 0.9)
        pose, wood, is_round = self._place_on_floor(rand, 0.65), _sample_wood(rand), rand.bernoulli(0.2) * 0.6
        top, leg = rand.log_uniform(0.025, 0.12), rand(0.035, 0.08)
        self.add(pose, (depth, width, top), wood, (is_round, is_round, 0), (0, 0, height - top))
        self._add_legs(pose, depth, width, (leg, leg, height - top), wood)
        self._add_small_objects(rand, pose.move(up=height), depth, width, 6)

    def _add_chairs(self) -> None:
        rand = self.make_rng(8)
        pose, cloth = self._place_on_floor(rand, 0.65), self.make_rng().material()
        thickness, back_height = rand.log_uniform(0.03, 0.14), rand(0.25, 0.6)
        self.add(pose, (0.46, 0.46, thickness), cloth, ROUNDED_BOX, (0, 0, 0.47 - thickness))
        slats = replace(cloth, porosity=rand.bernoulli(0.3) * 0.5, hole_pitch_m=0.11)
        offset = (0, 0.22, 0.45 + (0.6 - back_height) * rand(0, 0.5))
        self.add(pose, (0.46, thickness, back_height), slats, ROUNDED_BOX, offset, roll=-0.12)
        self._add_legs(pose, 0.46, 0.46, (0.035, 0.035, 0.45), _sample_wood(rand))

    def _add_beds_and_sofas(self) -> None:
        rand = self.make_rng(2)
        is_bed = rand.bernoulli(0.45)
        depth, width, height = np.where(is_bed, 2.0, 0.9), rand(0.9, 2.1), rand(0.42, 0.62)
        pose, cloth = self._place_at_wall(rand, 0.65, depth), replace(rand.material(), gloss=0.0)
        self.add(pose, (depth, width, height + 0.1), cloth, (0.4, 0.4, 0.42), (0, 0, -0.1))
        backrest_size = (np.where(is_bed, 0.1, 0.3), width, rand(0.8, 1.2))
        self.add(pose, backrest_size, cloth, ROUNDED_BOX, (0.1 - depth / 2, 0, 0))
        sofa = pose.mask(~is_bed)
        for side in (-1, 1):
            self.add(sofa, (depth, 0.24, height + 0.2), cloth, ROUNDED_BOX, (0, side * width / 2, 0))
            offset = (0.38 - depth / 2, side * width * rand(0.1, 0.3), height)
            self.add(pose, (0.42, 0.55, 0.18), rand.material(), SOFT_BOX, offset, pitch=rand(0.1, 1.1))
            offset = (rand(-0.2, 0.3) * depth, rand(-0.3, 0.3) * width, height - 0.1)
            self.add(pose, (0.45 * depth, rand(0.3, 0.8), rand(0.15, 0.3)), cloth, SPHERE, offset)

    def _add_shelves(self) -> None:
        rand = self.make_rng(3)
        depth, width, gap_m = rand(0.25, 0.42), rand(0.6, 1.8), rand(0.3, 0.45)
        pose, wood = self._place_at_wall(rand, 0.55, depth), _sample_wood(rand)
        for side in (-1, 1):
            self.add(pose, (depth, 0.03, 5 * gap_m), wood, offset=(0, side * width / 2, 0))
        for level in range(1, 6):
            shelf = pose.move(up=level * gap_m)
            self.add(shelf, (depth, width, 0.03), wood)
            colors = rand.color(0.2, 0.8, 0.6), rand.color(0.02, 0.2, 0.8)
            books = Material(*colors, STRIPES + rand.choice(5, 6, 7), 0.7)
            books_width = rand(0.2, 0.95) * width
            offset = (0, rand(-0.5, 0.5) * (width - books_width), -gap_m + 0.03)
            size = (depth * rand(0.5, 0.9), books_width, gap_m * rand(0.45, 0.85))
            self.add(shelf, size, books, offset=offset)
            self._add_small_objects(rand, shelf, depth, width, 1)

    def _add_floor_objects(self) -> None:
        rand = self.make_rng(14)
        roundness = rand.choice(0, 0, 0.5, 0.7, 1)
        size = (rand.log_uniform(0.15, 0.7), rand.log_uniform(0.15, 0.7), rand.log_uniform(0.1, 0.9))
        pose = self._place_on_floor(rand, 0.7)
        self.add(pose, size, rand.material(), (roundness, roundness, roundness * rand.bernoulli(0.5)))
        rand = self.make_rng(3)
        pose, height, is_plant = self._place_on_floor(rand, 0.35), rand(0.5, 1.7), rand.bernoulli(0.4)
        self.add(pose, (0.035, 0.035, height), _sample_wood(rand), CYLINDER_Z)
        shade = replace(rand.material(), emission=rand.choice(0, 0, 3))
        self.add(pose.mask(~is_plant), (0.35, 0.35, 0.28), shade, CYLINDER_Z, (0, 0, height))
        leaves = replace(sample_foliage(rand), hole_pitch_m=0.15, tile_m=0.6)
        self.add(pose.mask(is_plant), (0.6, 0.6, 0.8), leaves, SPHERE, (0, 0, height - 0.4))
        rand = self.make_rng()
        add_people(self, rand, self._place_on_floor(rand, 0.12), rand.bernoulli(0))
