"""Figure 4: parses drawn on an image, next to the segmentation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from hcm_torch.results import Detection, Result
from hcm_torch.visualization.canvas import Canvas, Circles, LineSegments, RasterImage, Text
from hcm_torch.visualization.colors import BACKGROUND_COLOR, CAPTION_COLOR, TEXT_COLOR, TILE_COLOR
from hcm_torch.visualization.figures.edgelets import EDGELET_LENGTH, ViewportTransform, make_part_segments
from hcm_torch.visualization.figures.landmarks import make_landmark_labels
from hcm_torch.visualization.figures.layout import stack_horizontally
from hcm_torch.visualization.parts import PartHierarchy

TILE_WIDTH = 288
TILE_HEIGHT = 216
MAX_DRAWN_PARSES = 20  # per image; each adds about 10 kB of SVG, and more are too small to read
MAX_SCORE_LABELS = 12  # per image; more would cover the masks
MAX_LANDMARK_LABELS = 16  # per image; beyond this, names appear only as tooltips
SCORE_LABEL_WIDTH = 34
SCORE_LABEL_HEIGHT = 17


@dataclass(frozen=True)
class Parse:
    """The drawn fields of a detection, in image coordinates."""

    score: float
    box: Sequence[float]
    leaves: np.ndarray  # [leaf, 3] x, y and angle; NaN where missing
    landmarks: dict[str, tuple[float, float]]

    @classmethod
    def from_detection(cls, detection: Detection, leaf_count: int) -> "Parse":
        leaves = np.where(detection.present[:leaf_count, None], detection.state[:leaf_count, :3], np.nan)
        return cls(detection.score, detection.box, leaves, detection.landmarks)

    @classmethod
    def from_row(cls, detection: dict[str, Any]) -> "Parse":
        leaves = np.array([leaf or [np.nan] * 3 for leaf in detection["leaves"]], float)
        return cls(detection["score"], detection["box"], leaves, detection.get("landmarks", {}))


class Scene:
    """An image and its mask, resized to fit a tile, and its parses."""

    def __init__(
        self,
        pixels: np.ndarray,
        mask: Image.Image,
        parses: list[Parse],
        width: int = TILE_WIDTH,
        height: int = TILE_HEIGHT,
    ) -> None:
        """`pixels` [h, w, 3] may be downsampled. `mask` has the image's full size and the values 0 and 255."""
        self.width = width
        self.height = height
        self.parses = parses
        self.viewport = ViewportTransform.from_frame(mask.width, mask.height, width, height)
        size = max(round(mask.width * self.viewport.scale), 1), max(round(mask.height * self.viewport.scale), 1)
        self.image = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
        self.mask = mask.resize(size, Image.Resampling.BILINEAR, reducing_gap=1.0)

    @classmethod
    def from_result(cls, result: Result, width: int = TILE_WIDTH, height: int = TILE_HEIGHT) -> "Scene":
        parses = [Parse.from_detection(detection, result.structure.leaf_count) for detection in result.detections]
        mask = Image.fromarray(result.mask.view(np.uint8) * np.uint8(255))
        return cls(result.preview, mask, parses, width, height)

    def center_image(self, image: Image.Image) -> RasterImage:
        return RasterImage((self.width - image.width) // 2, (self.height - image.height) // 2, image)

    def project_parse(self, parts: PartHierarchy, parse: Parse) -> tuple[np.ndarray, float]:
        """Return the endpoints [leaf, 4] of the parse's edgelets in the tile, and a line width for its scale."""
        is_present = np.isfinite(parse.leaves[:, 0])
        scale = 1.0  # image pixels per model pixel
        if is_present.sum() > 1:
            model_radius = max(_compute_rms_radius(parts.leaf_states[is_present]), 1.0)
            scale = _compute_rms_radius(parse.leaves[is_present]) / model_radius
        line_width = float(np.clip(1.3 * scale * self.viewport.scale, 1.4, 3.6))
        return self.viewport.compute_endpoints(parse.leaves, 0.8 * EDGELET_LENGTH * scale), line_width


def _compute_rms_radius(leaves: np.ndarray) -> float:
    return float(np.sqrt(leaves[:, :2].var(0).sum()))


def draw_parses(parts: PartHierarchy, scene: Scene) -> Canvas:
    """Draw the edgelets and landmarks of the first `MAX_DRAWN_PARSES` parses on the image."""
    parses = scene.parses[:MAX_DRAWN_PARSES]
    tile = Canvas(scene.width, scene.height, TILE_COLOR, [scene.center_image(scene.image)])
    for parse in parses:
        endpoints, line_width = scene.project_parse(parts, parse)
        tile.shapes.extend(make_part_segments(parts, endpoints, line_width, TEXT_COLOR))
    for parse in parses:
        positions = {name: scene.viewport(np.array(point)) for name, point in parse.landmarks.items()}
        if len(positions) * len(parses) <= MAX_LANDMARK_LABELS:
            tile.texts.extend(make_landmark_labels(positions, tile.width, 10))
        for name, (x, y) in positions.items():
            tile.shapes.append(Circles(np.array([[x, y, 3.5]]), BACKGROUND_COLOR, TEXT_COLOR, title=name))
    return tile


def draw_mask(scene: Scene) -> Canvas:
    """Draw the foreground in color on a faded background, with all boxes and, if there are few, their scores."""
    background = scene.image.convert("L").point([216 + value * 36 // 255 for value in range(256)]).convert("RGB")
    composite = Image.composite(scene.image, background, scene.mask)
    outline = ImageChops.subtract(scene.mask.filter(ImageFilter.BoxBlur(1)), scene.mask, scale=0.4)
    composite.paste(TEXT_COLOR, mask=outline)  # keeps a white object visible
    tile = Canvas(scene.width, scene.height, TILE_COLOR, [scene.center_image(composite)])
    boxes = scene.viewport(np.reshape([parse.box for parse in scene.parses], (-1, 2, 2))).reshape(-1, 4)
    box_sides = boxes[:, [[0, 1, 2, 1], [2, 1, 2, 3], [2, 3, 0, 3], [0, 3, 0, 1]]]  # [box, side, 4]
    tile.shapes.append(LineSegments(box_sides.reshape(-1, 4), CAPTION_COLOR, 0.7))
    if len(scene.parses) <= MAX_SCORE_LABELS:
        for parse, (left, top, _, _) in zip(scene.parses, boxes.tolist(), strict=True):
            x = min(max(left, 0), scene.width - SCORE_LABEL_WIDTH)
            y = min(max(top - SCORE_LABEL_HEIGHT, 0), scene.height - SCORE_LABEL_HEIGHT)
            text = Text(SCORE_LABEL_WIDTH / 2, 13, f"{parse.score:.2f}", 12, BACKGROUND_COLOR, "middle")
            tile.add_tile(x, y, Canvas(SCORE_LABEL_WIDTH, SCORE_LABEL_HEIGHT, TEXT_COLOR, texts=[text]))
    return tile


def draw_parses_and_mask(parts: PartHierarchy, scene: Scene) -> Canvas:
    return stack_horizontally(draw_parses(parts, scene), draw_mask(scene), gap=2)


def draw_thumbnail(pixels: np.ndarray, width: int = 188, height: int = 141) -> Canvas:
    empty_mask = Image.new("L", (pixels.shape[1], pixels.shape[0]))
    scene = Scene(pixels, empty_mask, [], width, height)
    return Canvas(width, height, TILE_COLOR, [scene.center_image(scene.image)])
