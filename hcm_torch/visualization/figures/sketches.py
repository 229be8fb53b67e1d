"""The model in its reference pose: its sketch, its shape prior and the competing root hypotheses."""

import numpy as np
from PIL import Image, ImageOps

from hcm_torch.results import Root
from hcm_torch.visualization.canvas import Canvas, LineSegments, RasterImage
from hcm_torch.visualization.colors import ACCENT_COLOR, GRID_COLOR, HIGHLIGHT_COLOR, TEXT_COLOR, TILE_COLOR
from hcm_torch.visualization.figures.edgelets import EDGELET_LENGTH, ViewportTransform, make_part_segments
from hcm_torch.visualization.figures.layout import add_caption, stack_horizontally
from hcm_torch.visualization.parts import PartHierarchy

SHAPE_PRIOR_COLOR = "#d5dae3"  # behind a sketch
MIN_VISIBLE_PROBABILITY = 0.25  # the viewport contains all pixels of the shape prior above this


def _draw_shape_prior(
    shape_prior: np.ndarray, leaves: np.ndarray, width: int, height: int, color: str = SHAPE_PRIOR_COLOR
) -> tuple[Canvas, ViewportTransform]:
    """Draw `shape_prior` [h, w], cropped to the foreground and `leaves` [leaf, 3]. Return the tile and its viewport."""
    foreground_points = np.argwhere(shape_prior > MIN_VISIBLE_PROBABILITY)[:, ::-1] + 0.5
    points = np.concatenate([leaves[:, :2], foreground_points])
    viewport = ViewportTransform.from_points(points, width, height, 2 * EDGELET_LENGTH)
    x, y = (-viewport.offset / viewport.scale).tolist()
    tile_to_model = 1 / viewport.scale, 0, x, 0, 1 / viewport.scale, y
    gray = Image.fromarray((shape_prior.clip(0, 1) * 255).astype(np.uint8))
    gray = gray.transform((width, height), Image.Transform.AFFINE, tile_to_model, Image.Resampling.BILINEAR)
    return Canvas(width, height, TILE_COLOR, [RasterImage(0, 0, ImageOps.colorize(gray, TILE_COLOR, color))]), viewport


def draw_sketch(parts: PartHierarchy, width: int, height: int) -> Canvas:
    """Draw the leaves in their parts' colors on the shape prior, with thinner lines for alternatives."""
    tile, viewport = _draw_shape_prior(parts.structure.silhouette, parts.leaf_states, width, height)
    alternative_leaves = {leaf for leaf in parts.leaves[parts.root] if parts.is_alternative(leaf)}
    default_leaves = set(parts.leaves[parts.root]) - alternative_leaves
    endpoints = viewport.compute_endpoints(parts.leaf_states)
    tile.shapes.extend(make_part_segments(parts, endpoints, viewport.line_width * 0.45, leaf_subset=alternative_leaves))
    tile.shapes.extend(make_part_segments(parts, endpoints, viewport.line_width, leaf_subset=default_leaves))
    return tile


def draw_model_panels(parts: PartHierarchy, width: int = 384, height: int = 288) -> Canvas:
    """Draw the sketch, the shape prior, and the leaves colored by the learning stage that added them."""
    structure = parts.structure
    shape_prior, viewport = _draw_shape_prior(structure.silhouette, parts.leaf_states, width, height, TEXT_COLOR)
    is_top_down = structure.top_down[: structure.leaf_count]
    endpoints = viewport.compute_endpoints(parts.leaf_states)
    stages = Canvas(width, height, TILE_COLOR)
    stages.shapes.append(LineSegments(endpoints[is_top_down], HIGHLIGHT_COLOR, viewport.line_width))
    stages.shapes.append(LineSegments(endpoints[~is_top_down], TEXT_COLOR, viewport.line_width))
    sketch_caption = f"Sketch: {len(endpoints)} edgelets in {len(parts.colored_parts)} parts"
    return stack_horizontally(
        add_caption(draw_sketch(parts, width, height), sketch_caption),
        add_caption(shape_prior, "Shape prior"),
        add_caption(stages, "Learned bottom-up (black), added top-down (orange)"),
    )


def draw_node_in_model(parts: PartHierarchy, node: int, width: int, height: int) -> Canvas:
    """Draw the leaves of `node` in color and the other leaves of its component in gray."""
    component_leaves = parts.leaves[parts.get_component_root(node)]
    viewport = ViewportTransform.from_points(parts.leaf_states[component_leaves], width, height, 1.5 * EDGELET_LENGTH)
    endpoints = viewport.compute_endpoints(parts.leaf_states, 1.2 * EDGELET_LENGTH)
    model_segments = LineSegments(endpoints[component_leaves], GRID_COLOR, viewport.line_width)
    node_segments = make_part_segments(
        parts, endpoints, max(viewport.line_width, 2), leaf_subset=set(parts.leaves[node]), selected_node=node
    )
    return Canvas(width, height, TILE_COLOR, [model_segments, *node_segments], **parts.get_attributes(node))


def draw_node(parts: PartHierarchy, node: int, size: int) -> Canvas:
    """Draw only the leaves of `node`, scaled to fill a square tile of `size` pixels."""
    edgelets = parts.leaf_states[parts.leaves[node]]
    viewport = ViewportTransform.from_points(edgelets, size, size, EDGELET_LENGTH)
    segments = LineSegments(viewport.compute_endpoints(edgelets), parts.get_color(node), 2)
    return Canvas(size, size, TILE_COLOR, [segments], **parts.get_attributes(node))


def draw_root(root: Root, is_selected: bool, width: int = 188, height: int = 150) -> Canvas:
    """Draw a root hypothesis's sketch on its shape prior."""
    tile, viewport = _draw_shape_prior(root.silhouette, root.sketch, width, height)
    color = ACCENT_COLOR if is_selected else TEXT_COLOR
    tile.shapes.append(LineSegments(viewport.compute_endpoints(root.sketch), color, viewport.line_width))
    return tile
