"""Synthetic images of a quadruped on a cluttered background, with exact masks."""

import colorsys
import math
import random
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

WIDTH = 320
HEIGHT = 240
_SUPERSAMPLING = 2  # For antialiased edges.
_CANVAS_SIZE = (WIDTH * _SUPERSAMPLING, HEIGHT * _SUPERSAMPLING)

_Color: TypeAlias = tuple[int, int, int]
_Chain: TypeAlias = list[tuple[complex, float]]  # A kinematic chain: joints as x + iy, each with the limb's radius.

# Hue, saturation and value of the coats: bay, chestnut, black, cream, gray, dun.
_COAT_COLORS = [
    (0.05, 0.7, 0.42),
    (0.045, 0.8, 0.66),
    (0.07, 0.2, 0.17),
    (0.11, 0.16, 0.95),
    (0.62, 0.14, 0.36),
    (0.08, 0.72, 0.8),
]


def make_demo_image(index: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return an image [240, 320, 3] uint8 and its mask [240, 320] bool. The result is deterministic."""
    rng = random.Random(f"{seed}/{index}")
    scene = make_background(rng)
    far_legs, near_side, hair = _apply_random_pose(_sample_skeleton(rng), rng)
    mask = _rasterize_chains(far_legs + near_side + hair)

    hue, saturation, value = rng.choice(_COAT_COLORS)
    coat = _shade_coat(_sample_color(rng, hue, saturation, value), mask, rng)
    shadow_mask = ImageChops.subtract(_rasterize_chains(far_legs), _rasterize_chains(near_side))
    coat.paste(_sample_color(rng, hue, saturation, 0.78 * value), mask=shadow_mask)
    coat.paste(_sample_color(rng, hue, saturation, 0.6 * value), mask=_rasterize_chains(hair))
    scene.paste(coat, mask=mask)

    noise = np.random.default_rng(rng.getrandbits(32)).integers(-4, 5, (HEIGHT, WIDTH, 1), dtype=np.int16)
    pixels = (np.asarray(scene.reduce(_SUPERSAMPLING)) + noise).clip(0, 255).astype(np.uint8)
    return pixels, np.asarray(mask.reduce(_SUPERSAMPLING)) > 127


def make_background(rng: random.Random) -> Image.Image:
    """Render a 640 x 480 landscape, whose trees, fence, rocks and grass recur across images as distractors."""
    width, height = _CANVAS_SIZE
    horizon = rng.uniform(0.25, 0.55) * height
    grass_hue = rng.uniform(0.17, 0.33)
    scene = Image.new("RGB", _CANVAS_SIZE, _sample_color(rng, 0.57, rng.uniform(0.15, 0.45), 0.92, 0.03))
    scene.paste("white", mask=_sample_value_noise(rng, 6, 12, 130))
    draw = ImageDraw.Draw(scene)

    def draw_ridge(base_y: float, amplitude: float, color: _Color) -> None:
        phase = rng.uniform(0, 7)
        frequency = rng.uniform(3, 8) / width
        skyline = [
            (x, base_y + amplitude * math.sin(phase + frequency * x) * math.cos(0.4 * frequency * x))
            for x in range(0, width + 1, 8)
        ]
        draw.polygon([*skyline, (width, height), (0, height)], fill=color)

    def draw_cluster(x: float, y: float, size: float, hue: float, saturation: float, value: float) -> None:
        for _ in range(7):
            center = (x + rng.uniform(-size, size), y + 0.6 * rng.uniform(-size, size))
            draw.circle(center, rng.uniform(0.45, 0.8) * size, fill=_sample_color(rng, hue, saturation, value))

    draw_ridge(horizon - 45, 40, _sample_color(rng, 0.52, 0.25, 0.7, 0.06))
    draw_ridge(horizon, 12, _sample_color(rng, grass_hue, 0.45, 0.68))
    draw_ridge(rng.uniform(horizon + 60, height), 25, _sample_color(rng, grass_hue, 0.52, 0.6, 0.03))
    for _ in range(rng.randint(2, 5)):  # Trees.
        x = rng.uniform(0, width)
        y = horizon + rng.uniform(12, 50)
        size = rng.uniform(20, 44)
        trunk = [(x, y), (x + rng.uniform(-6, 6), y - 2 * size)]
        draw.line(trunk, _sample_color(rng, 0.09, 0.3, 0.45), int(size / 4))
        draw_cluster(x, y - 2.4 * size, size, grass_hue + 0.08, 0.52, 0.52)
    if rng.random() < 0.6:
        _draw_fence(draw, horizon + rng.uniform(50, 110), rng)
    for _ in range(rng.randint(3, 7)):  # Rocks and bushes.
        position = (rng.uniform(0, width), rng.uniform(horizon + 70, height))
        draw_cluster(*position, rng.uniform(7, 20), *rng.choice([(0.12, 0.08, 0.64), (grass_hue + 0.06, 0.58, 0.48)]))
    for _ in range(160):  # Blades of grass.
        x = rng.uniform(0, width)
        y = rng.uniform(horizon + 40, height)
        color = _sample_color(rng, grass_hue, 0.6, rng.uniform(0.45, 0.78), 0.03)
        draw.line([(x, y), (x + rng.uniform(-6, 6), y - rng.uniform(6, 18))], color, 2)
    scene.paste("black", mask=_sample_value_noise(rng, 24, 30, 20))
    return scene


def _draw_fence(draw: ImageDraw.ImageDraw, base_y: float, rng: random.Random) -> None:
    width = _CANVAS_SIZE[0]
    slope = rng.uniform(-0.1, 0.1)
    post_spacing = rng.randint(55, 110)
    color = _sample_color(rng, 0.11, 0.25, rng.uniform(0.6, 0.8))
    for rail_y in (base_y - 14, base_y - 36):
        draw.line([(0, rail_y), (width, rail_y + slope * width)], color, 5)
    for x in range(rng.randrange(post_spacing), width, post_spacing):
        draw.line([(x, base_y + slope * x + 6), (x, base_y + slope * x - 50)], color, 7)


def _build_chain(start: complex, radius: float, *bones: tuple[float, float, float]) -> _Chain:
    """Each bone is a length, a direction in degrees from +x towards +y, and the radius at its end."""
    joints = [(start, radius)]
    for length, degrees, end_radius in bones:
        joints.append((joints[-1][0] + length * _make_unit_vector(degrees), end_radius))
    return joints


def _make_unit_vector(degrees: float) -> complex:
    return complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))


def _sample_skeleton(rng: random.Random) -> list[list[_Chain]]:
    """Return three layers: far legs, near side, and mane and tail. The animal faces +x and is about 100 units long."""

    def build_foreleg(swing: float) -> _Chain:
        bend = swing + rng.uniform(0, 12)
        return _build_chain(
            17 + 3j, 6.5, (13, 92 + swing, 3.6), (11, 90 + swing, 2.7), (15, 90 + bend, 2), (3, 70 + bend, 2.8)
        )

    def build_hind_leg(swing: float) -> _Chain:
        bend = swing + rng.uniform(-8, 4)
        return _build_chain(
            -20 - 1j, 10, (14, 84 + swing, 5.6), (15, 116 + swing, 2.8), (16, 90 + bend, 2), (3, 70 + bend, 2.8)
        )

    fore_swing = rng.uniform(5, 13)
    hind_swing = rng.uniform(5, 13)
    neck_angle = rng.uniform(-11, 11)
    head_angle = 36 + neck_angle + rng.uniform(-10, 10)
    tail_angle = rng.uniform(-12, 14)

    trunk = [(-19 - 2j, 12.0), (-4 + 0.5j, 11.5), (8 + 0.5j, 12.5), (16 - 1j, 12.5)]
    neck = _build_chain(18 - 3j, 10.5, (16, -52 + neck_angle, 6.8), (13, -44 + neck_angle, 5))
    neck_end = neck[-1][0]
    head = _build_chain(neck_end, 5, (4, head_angle, 5.6), (14, head_angle, 3))
    ear = _build_chain(neck_end, 2.4, (6, head_angle - 135, 1.9), (4, head_angle - 130, 0.6))
    neck_normal = _make_unit_vector(-140 + neck_angle)
    mane = [(joint + neck_normal * radius, 2.2) for joint, radius in neck]
    tail = _build_chain(-28 - 8j, 2.2, (8, 150 + tail_angle, 3), (11, 112 + tail_angle, 3.8), (15, 100 + tail_angle, 1))
    far_legs = [build_foreleg(fore_swing), build_hind_leg(-hind_swing)]
    near_side = [trunk, neck, head, ear, build_foreleg(-fore_swing), build_hind_leg(hind_swing)]
    return [far_legs, near_side, [mane, tail]]


def _apply_random_pose(layers: list[list[_Chain]], rng: random.Random) -> list[list[_Chain]]:
    """Mirror with probability 0.5, then rotate, scale and translate so that the animal lies inside the canvas."""
    is_mirrored = rng.random() < 0.5
    rotation = _make_unit_vector(rng.uniform(-6, 6))

    def rotate_joint(joint: complex) -> complex:
        return rotation * (-joint.conjugate() if is_mirrored else joint)

    joints = np.array([rotate_joint(joint) for layer in layers for chain in layer for joint, _ in chain])
    box_corner = complex(joints.real.min() - 7, joints.imag.min() - 5)
    box_size = complex(joints.real.max() + 7, joints.imag.max() + 6) - box_corner
    scale = rng.uniform(0.66, 0.98) * min(_CANVAS_SIZE[0] / box_size.real, _CANVAS_SIZE[1] / box_size.imag)
    max_offset = complex(*_CANVAS_SIZE) - scale * box_size
    offset = complex(rng.random() * max_offset.real, rng.uniform(0.4, 1) * max_offset.imag)

    def transform_chain(chain: _Chain) -> _Chain:
        return [(offset + scale * (rotate_joint(joint) - box_corner), scale * radius) for joint, radius in chain]

    return [[transform_chain(chain) for chain in layer] for layer in layers]


def _rasterize_chains(chains: list[_Chain]) -> Image.Image:
    """Return a mask of the joints' discs, each joined to the next along their outer tangents."""
    mask = Image.new("L", _CANVAS_SIZE)
    draw = ImageDraw.Draw(mask)
    for chain in chains:
        for joint, radius in chain:
            draw.circle((joint.real, joint.imag), radius, fill=255)
        for (start, start_radius), (end, end_radius) in pairwise(chain):
            direction = (end - start) / abs(end - start)
            slope = (start_radius - end_radius) / abs(end - start)
            left_normal, right_normal = (direction * complex(slope, side * math.sqrt(1 - slope**2)) for side in (1, -1))
            corners = [
                start + start_radius * left_normal,
                end + end_radius * left_normal,
                end + end_radius * right_normal,
                start + start_radius * right_normal,
            ]
            draw.polygon([(corner.real, corner.imag) for corner in corners], fill=255)
    return mask


def _sample_color(rng: random.Random, hue: float, saturation: float, value: float, hue_jitter: float = 0.012) -> _Color:
    hue += rng.uniform(-hue_jitter, hue_jitter)
    value = min(1, value * rng.uniform(0.92, 1.08))
    red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(hue % 1, saturation, value))
    return red, green, blue


def _sample_value_noise(rng: random.Random, column_count: int, row_count: int, amplitude: int) -> Image.Image:
    """Return a canvas-sized bilinear interpolation of a grid of random values from 0 to `amplitude`."""
    values = bytes(rng.randrange(amplitude) for _ in range(column_count * row_count))
    return Image.frombytes("L", (column_count, row_count), values).resize(_CANVAS_SIZE, Image.Resampling.BILINEAR)


def _shade_coat(color: _Color, mask: Image.Image, rng: random.Random) -> Image.Image:
    """Return a canvas of `color`, lit from above according to the vertical gradient of the blurred `mask`."""
    blurred = mask.reduce(4).filter(ImageFilter.GaussianBlur(3))
    shifted_up = ImageChops.offset(blurred, 0, -2)
    shifted_down = ImageChops.offset(blurred, 0, 2)
    highlight = ImageChops.subtract(shifted_up, shifted_down, 4)
    shadow = ImageChops.subtract(shifted_down, shifted_up, 2)
    coat = Image.new("RGB", _CANVAS_SIZE, color)
    coat.paste("white", mask=highlight.resize(_CANVAS_SIZE, Image.Resampling.BILINEAR))
    coat.paste("black", mask=shadow.resize(_CANVAS_SIZE, Image.Resampling.BILINEAR))
    coat.paste("black", mask=_sample_value_noise(rng, 20, 15, 28))
    return coat
