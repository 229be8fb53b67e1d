"""Figure 5, right: each part's proposals in one image, and its final parse."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from hcm_torch.results import Result
from hcm_torch.visualization.canvas import Canvas, Circles
from hcm_torch.visualization.colors import BACKGROUND_COLOR, TEXT_COLOR, TILE_COLOR
from hcm_torch.visualization.figures.edgelets import make_part_segments
from hcm_torch.visualization.figures.layout import add_caption, arrange_grid, stack_horizontally
from hcm_torch.visualization.figures.parses import Scene
from hcm_torch.visualization.figures.sketches import draw_node_in_model
from hcm_torch.visualization.parts import PartHierarchy

MAX_DRAWN_PROPOSALS = 60  # per node; more would cover the image


def draw_proposals(
    parts: PartHierarchy, result: Result, proposals: Mapping[str, np.ndarray], nodes: list[int]
) -> Canvas:
    """Draw each of `nodes` in the model, next to its proposals and its edgelets in the best parse of `result`.

    `proposals` maps a node id to [k, 3] x, y and score. A proposal's radius increases with its rank by score.
    """
    scene = Scene.from_result(result, 252, 189)
    gray = scene.image.convert("L").convert("RGB")
    faded_image = scene.center_image(Image.blend(gray, Image.new("RGB", gray.size, BACKGROUND_COLOR), 0.45))
    endpoints, line_width = scene.project_parse(parts, scene.parses[0])
    cards = []
    for node in nodes:
        node_id = parts.structure.ids[node]
        node_proposals = proposals[node_id]
        top_proposals = node_proposals[np.argsort(node_proposals[:, 2], kind="stable")[-MAX_DRAWN_PROPOSALS:]]
        radii = 2.5 + 4 * np.linspace(1, 0, len(top_proposals))[::-1] ** 4
        circles = np.column_stack([scene.viewport(top_proposals), radii])
        attributes = parts.get_attributes(node)
        tile = Canvas(scene.width, scene.height, TILE_COLOR, [faded_image], **attributes)
        tile.shapes.extend(make_part_segments(parts, endpoints, line_width, TEXT_COLOR, set(parts.leaves[node]), node))
        tile.shapes.append(Circles(circles, parts.get_color(node), **attributes))
        card = stack_horizontally(draw_node_in_model(parts, node, 130, scene.height), tile, gap=2)
        count = len(node_proposals)
        cards.append(add_caption(card, f"Part {node_id}: {count:,} proposal{'s' * (count != 1)}"))
    return arrange_grid(cards, 3)
