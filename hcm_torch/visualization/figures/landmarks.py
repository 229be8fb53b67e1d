"""Named landmarks on an image, and the Procrustes superimposition of all shapes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from hcm_torch.data.image_io import read_image
from hcm_torch.export.jsonl import Row
from hcm_torch.visualization.canvas import Canvas, Circles, LineSegments, RasterImage, Text, measure_text_width
from hcm_torch.visualization.colors import (
    ACCENT_COLOR,
    BACKGROUND_COLOR,
    HIGHLIGHT_COLOR,
    TEXT_COLOR,
    TILE_COLOR,
)
from hcm_torch.visualization.figures.edgelets import ViewportTransform
from hcm_torch.visualization.figures.layout import sample_evenly
from hcm_torch.visualization.shape_analysis import Superimposition

DETAIL_WIDTH = 578
DETAIL_HEIGHT = 360
SHAPE_COLOR = "#98a2b3"
ERROR_COLOR = "#f5b700"
MAX_DRAWN_POINTS = 6000  # of shapes that are not outliers; each adds 40 bytes of SVG
MAX_DRAWN_OUTLIERS = 30


def draw_landmark_detail(image_path: Path, row: Row, detection: Row) -> Canvas:
    """Draw one detection's named landmarks on a crop around it, with circles whose radius is the expected error."""
    landmarks = detection["landmarks"]
    image_size = np.array([row["width"], row["height"]])
    points = np.array([*landmarks.values(), detection["box"][:2], detection["box"][2:]], float)
    margin = 0.08 * max(np.ptp(points, axis=0).max(), 1.0)
    viewport = ViewportTransform.from_points(points, DETAIL_WIDTH, DETAIL_HEIGHT, margin)
    image = Image.fromarray(read_image(image_path, math.ceil(image_size.max() * viewport.scale)).pixels)
    x_step, y_step = image.size / image_size / viewport.scale
    tile_to_image = x_step, 0, -viewport.offset[0] * x_step, 0, y_step, -viewport.offset[1] * y_step
    size = DETAIL_WIDTH, DETAIL_HEIGHT
    crop = image.transform(size, Image.Transform.AFFINE, tile_to_image, Image.Resampling.BILINEAR, fillcolor=TILE_COLOR)

    tile = Canvas(*size, TILE_COLOR, [RasterImage(0, 0, crop)])
    positions = {name: viewport(np.array(position)) for name, position in landmarks.items()}
    for name, position in positions.items():
        is_given = name in detection.get("given_landmarks", ())
        error = None if is_given else detection.get("landmark_errors", {}).get(name)
        title = f"{name}: given" if is_given else name
        if error is not None:
            title = f"{name}: expected error {error:.1f} px"
            tile.shapes.append(LineSegments(_make_circle(position, error * viewport.scale), ERROR_COLOR, 1.3))
        color = ACCENT_COLOR if is_given else BACKGROUND_COLOR
        tile.shapes.append(Circles(np.array([[*position, 2.5]]), color, TEXT_COLOR, title=title))
    tile.texts.extend(make_landmark_labels(positions, tile.width, 12))
    return tile


def draw_superimposition(superimposition: Superimposition, names: Sequence[str]) -> Canvas:
    """Draw the aligned landmarks in gray and their named means in black. Outliers' residuals are highlighted."""
    aligned = np.stack([superimposition.aligned.real, superimposition.aligned.imag], axis=2)  # [shape, landmark, 2]
    mean = np.column_stack([superimposition.mean.real, superimposition.mean.imag])
    is_present = np.isfinite(superimposition.aligned)
    canvas = Canvas(760, 440, TILE_COLOR)
    viewport = ViewportTransform.from_points(aligned[is_present], canvas.width, canvas.height, 0.04)
    aligned = viewport(aligned)
    mean = viewport(mean)

    inliers = sample_evenly(np.flatnonzero(~superimposition.is_outlier).tolist(), MAX_DRAWN_POINTS // len(names))
    canvas.shapes.append(Circles(_append_radius(aligned[inliers][is_present[inliers]], 1.2), SHAPE_COLOR, SHAPE_COLOR))
    outliers = [index for index in np.argsort(-superimposition.distances) if superimposition.is_outlier[index]]
    for index in outliers[:MAX_DRAWN_OUTLIERS]:
        title = superimposition.shapes[index].image
        points = aligned[index][is_present[index]]
        canvas.shapes.append(LineSegments(np.hstack([mean[is_present[index]], points]), HIGHLIGHT_COLOR, 0.6))
        canvas.shapes.append(Circles(_append_radius(points, 2.5), HIGHLIGHT_COLOR, title=title))
    positions = {name: position for name, position in zip(names, mean, strict=True) if np.isfinite(position).all()}
    canvas.shapes.append(Circles(_append_radius(np.array(list(positions.values())), 3), TEXT_COLOR))
    canvas.texts.extend(make_landmark_labels(positions, canvas.width, 13))
    return canvas


def make_landmark_labels(positions: Mapping[str, np.ndarray], tile_width: int, size: int) -> list[Text]:
    """Return each name above its position [2] in a tile, to the right of it or, at the tile's edge, to the left."""
    labels = []
    for name, (x, y) in positions.items():
        fits_right = x + 5 + measure_text_width(name, size) <= tile_width
        label_x = x + 5 if fits_right else x - 5
        label_y = max(y - 5, size)
        labels.append(
            Text(label_x, label_y, name, size, TEXT_COLOR, "start" if fits_right else "end", BACKGROUND_COLOR)
        )
    return labels


def _append_radius(points: np.ndarray, radius: float) -> np.ndarray:
    return np.column_stack([points, np.full(len(points), radius)])


def _make_circle(center: np.ndarray, radius: float) -> np.ndarray:
    """Return the endpoints [segment, 4] of a regular polygon that approximates a circle."""
    angles = np.linspace(0, 2 * np.pi, 25)
    vertices = center + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    return np.hstack([vertices[:-1], vertices[1:]])
