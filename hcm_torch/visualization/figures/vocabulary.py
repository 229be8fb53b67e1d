"""Figure 6: each level's concepts, and a histogram of their instance counts in the training images."""

import numpy as np

from hcm_torch.results import Vocabulary
from hcm_torch.visualization.canvas import Canvas, LineSegments, Text
from hcm_torch.visualization.colors import CAPTION_COLOR, TEXT_COLOR, TILE_COLOR
from hcm_torch.visualization.figures.charts import draw_histogram
from hcm_torch.visualization.figures.edgelets import EDGELET_LENGTH, ViewportTransform
from hcm_torch.visualization.figures.layout import arrange_grid, stack_horizontally, stack_vertically

CONCEPT_GRID_WIDTH = 840
MAX_DRAWN_CONCEPTS = 120  # per level


def draw_vocabularies(vocabularies: list[Vocabulary]) -> Canvas:
    levels = [_draw_vocabulary(vocabulary) for vocabulary in vocabularies if len(vocabulary.sketches)]
    return stack_vertically(*levels, gap=16)


def _draw_vocabulary(vocabulary: Vocabulary) -> Canvas:
    concept_count = len(vocabulary.sketches)
    drawn_count = min(concept_count, MAX_DRAWN_CONCEPTS)
    column_count = 16 if vocabulary.level < 2 else 12 if vocabulary.level < 4 or concept_count > 48 else 8
    tiles = [_draw_concept(vocabulary, index, CONCEPT_GRID_WIDTH // column_count - 4) for index in range(drawn_count)]
    grid = arrange_grid(tiles, column_count, gap=4)
    caption = f"{concept_count} concept{'s' * (concept_count != 1)}"
    if drawn_count < concept_count:
        caption += f", the first {drawn_count} shown"
    heading = [Text(0, 16, f"Level {vocabulary.level}", 15), Text(66, 16, caption, 13, CAPTION_COLOR)]
    concepts = Canvas(CONCEPT_GRID_WIDTH, grid.height + 26, tiles=[(0, 26, grid)], texts=heading)
    histogram = draw_histogram(vocabulary.instances.astype(float), "instances", "concepts", 304, 136, is_integer=True)
    return stack_horizontally(concepts, histogram, gap=24)


def _draw_concept(vocabulary: Vocabulary, index: int, size: int) -> Canvas:
    edgelets = vocabulary.sketches[index]
    viewport = ViewportTransform.from_points(edgelets, size, size, EDGELET_LENGTH)
    title = f"Concept {index}: {vocabulary.instances[index]:,} instances"
    if children := vocabulary.children[index].tolist():
        title += f", composed of {', '.join(map(str, children))} of level {vocabulary.level - 1}"
    line_width = float(np.clip(viewport.scale, 1.2, 2))
    segments = LineSegments(viewport.compute_endpoints(edgelets), TEXT_COLOR, line_width)
    return Canvas(size, size, TILE_COLOR, [segments], title=title)
