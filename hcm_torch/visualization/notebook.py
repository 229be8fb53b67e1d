"""The PNG representations of results and models in a notebook."""

from hcm_torch.results import Result, Structure
from hcm_torch.visualization.canvas import Canvas, Text, measure_text_width
from hcm_torch.visualization.colors import HIGHLIGHT_COLOR, TILE_COLOR
from hcm_torch.visualization.figures.layout import add_margin, stack_vertically
from hcm_torch.visualization.figures.parses import Scene, draw_parses_and_mask
from hcm_torch.visualization.figures.sketches import draw_model_panels
from hcm_torch.visualization.figures.tree import draw_tree
from hcm_torch.visualization.parts import PartHierarchy

MAX_TILE_SIZE = 440
MIN_TILE_SIZE = 48
FORCED_MODEL_NOTICE = "Forced with learn.refuse=false: the training images failed the test for a common object."


def render_result_png(result: Result) -> bytes:
    """Render the parses next to the mask, above any warnings; or the error if the image is unreadable."""
    if result.error:
        return _draw_notice(result.error).render_png()
    scale = MAX_TILE_SIZE / max(result.width, result.height)
    width = max(round(result.width * scale), MIN_TILE_SIZE)
    height = max(round(result.height * scale), MIN_TILE_SIZE)
    figure = draw_parses_and_mask(PartHierarchy(result.structure), Scene.from_result(result, width, height))
    return stack_vertically(figure, *map(_draw_notice, result.warnings)).render_png()


def render_model_png(structure: Structure, refusal: str | None = None) -> bytes:
    """Render each component's sketch and shape prior above its tree, with a notice if `refusal` is set."""
    components = PartHierarchy(structure).split_components()
    figures = [draw(parts) for parts in components for draw in (draw_model_panels, draw_tree)]
    notices = [] if refusal is None else [_draw_notice(FORCED_MODEL_NOTICE)]
    return add_margin(stack_vertically(*notices, *figures)).render_png()


def _draw_notice(message: str) -> Canvas:
    text = Text(12, 25, message, 13, HIGHLIGHT_COLOR)
    return Canvas(measure_text_width(message, text.size) + 24, 40, TILE_COLOR, texts=[text])
