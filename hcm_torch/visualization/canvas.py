"""Vector shapes that render to SVG and, through Pillow, to PNG, without a plotting library's import time.

Coordinates are pixels from the canvas's top left corner. A canvas has three layers, from bottom to top: shapes,
nested canvases (tiles) and text.
"""

import base64
import io
import unicodedata
import zlib
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal

import numpy as np
from markupsafe import Markup, escape
from PIL import Image, ImageDraw, ImageFont

from hcm_torch.visualization.colors import BACKGROUND_COLOR, TEXT_COLOR

SUPERSAMPLING = 3  # Pillow does not antialias shapes, so they are rasterized at this factor and downsampled


@dataclass(frozen=True, kw_only=True)
class InteractiveElement:
    """The SVG attributes that a report uses for tooltips and highlighting. PNG output ignores them."""

    title: str = ""  # tooltip
    part: str = ""  # id of the node that hovering over the element selects
    lineage: str = ""  # space-separated ids of the nodes whose selection highlights the element

    def wrap_svg(self, content: str) -> str:
        """Return the SVG fragment `content` in a group that carries the attributes."""
        if self.title:
            content = f"<title>{_escape_xml(self.title)}</title>{content}"
        if self.part:
            return f'<g data-part="{escape(self.part)}" data-lineage="{escape(self.lineage)}">{content}</g>'
        return f"<g>{content}</g>" if self.title else content


@dataclass(frozen=True)
class LineSegments(InteractiveElement):
    """Straight lines with round caps, and an optional outline for contrast with an image."""

    endpoints: np.ndarray  # [line, 4] x0, y0, x1, y1
    color: str
    width: float = 1.0
    outline_color: str | None = None

    def _list_layers(self) -> list[tuple[str, float]]:
        outline = [(self.outline_color, self.width + 1.4)] if self.outline_color else []
        return [*outline, (self.color, self.width)]

    def render_svg(self) -> str:
        path = ("M%.1f %.1f %.1f %.1f" * len(self.endpoints)) % tuple(self.endpoints.ravel().tolist())
        return "".join(
            f'<path d="{path}" stroke="{color}" stroke-width="{width:.2g}"/>' for color, width in self._list_layers()
        )

    def draw_on(self, image: Image.Image) -> None:
        draw = ImageDraw.Draw(image)
        lines = (self.endpoints * SUPERSAMPLING).tolist()
        for color, width in self._list_layers():
            cap_radius = (width * SUPERSAMPLING - 1) / 2
            for line in lines:
                draw.line(line, color, round(width * SUPERSAMPLING))
                if width > 2:  # the caps of thinner lines are not visible
                    draw.circle(line[:2], cap_radius, color)
                    draw.circle(line[2:], cap_radius, color)


@dataclass(frozen=True)
class Circles(InteractiveElement):
    """Filled circles with an outline of one pixel."""

    circles: np.ndarray  # [circle, 3] x, y, radius
    color: str
    outline_color: str = BACKGROUND_COLOR

    def render_svg(self) -> str:
        circles = "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{r:.1f}"/>' for x, y, r in self.circles.tolist())
        return f'<g fill="{self.color}" stroke="{self.outline_color}">{circles}</g>'

    def draw_on(self, image: Image.Image) -> None:
        draw = ImageDraw.Draw(image)
        for x, y, radius in (self.circles * SUPERSAMPLING).tolist():
            draw.circle((x, y), radius + SUPERSAMPLING / 2, self.color, self.outline_color, SUPERSAMPLING)


@dataclass(frozen=True)
class Rectangle(InteractiveElement):
    """A filled, axis-aligned rectangle."""

    x: float
    y: float
    width: float
    height: float
    color: str

    def render_svg(self) -> str:
        size = f'width="{self.width:.1f}" height="{self.height:.1f}"'
        return f'<rect x="{self.x:.1f}" y="{self.y:.1f}" {size} fill="{self.color}"/>'

    def draw_on(self, image: Image.Image) -> None:
        box = self.x, self.y, self.x + self.width, self.y + self.height
        left, top, right, bottom = (round(value * SUPERSAMPLING) for value in box)
        image.paste(self.color, (left, top, right, bottom))


@dataclass(frozen=True)
class RasterImage(InteractiveElement):
    """An RGB image, drawn at one canvas pixel per image pixel."""

    x: int
    y: int
    image: Image.Image

    @cached_property
    def _svg_element(self) -> str:
        buffer = io.BytesIO()
        self.image.save(buffer, "JPEG", quality=85)
        data_uri = "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        size = f'width="{self.image.width}" height="{self.image.height}"'
        return f'<image x="{self.x}" y="{self.y}" {size} href="{data_uri}"/>'

    @cached_property
    def element_id(self) -> str:
        return f"image-{zlib.crc32(self._svg_element.encode()):08x}"

    def render_svg(self) -> str:
        return f'<g id="{self.element_id}">{self._svg_element}</g>'

    def draw_on(self, image: Image.Image) -> None:
        size = self.image.width * SUPERSAMPLING, self.image.height * SUPERSAMPLING
        position = self.x * SUPERSAMPLING, self.y * SUPERSAMPLING
        image.paste(self.image.resize(size, Image.Resampling.NEAREST), position)


@dataclass(frozen=True)
class Text:
    """One line of text, with an optional outline for contrast with an image."""

    x: float
    y: float  # of the baseline
    text: str
    size: int = 12
    color: str = TEXT_COLOR
    anchor: Literal["start", "middle", "end"] = "start"
    outline_color: str | None = None

    def render_svg(self) -> str:
        style = f'font-size="{self.size}" fill="{self.color}" text-anchor="{self.anchor}"'
        if self.outline_color:
            style += f' stroke="{self.outline_color}" stroke-width="2.5" stroke-linejoin="round" paint-order="stroke"'
        return f'<text x="{self.x:.1f}" y="{self.y:.1f}" {style}>{_escape_xml(self.text)}</text>'

    def draw_on(self, image: Image.Image) -> None:
        # Pillow's default font has no accented letters, and a line break would move the anchor.
        decomposed = unicodedata.normalize("NFKD", _replace_unprintable(self.text))
        unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
        ImageDraw.Draw(image).text(
            (round(self.x), round(self.y)),
            unaccented,
            self.color,
            _load_font(self.size),
            {"start": "ls", "middle": "ms", "end": "rs"}[self.anchor],
            stroke_width=1 if self.outline_color else 0,
            stroke_fill=self.outline_color,
        )


Shape = LineSegments | Circles | Rectangle | RasterImage


@dataclass(frozen=True)
class Canvas(InteractiveElement):
    """A figure. Add all content before rendering: the raster is cached, so that a shared tile is rasterized once."""

    width: int
    height: int
    background: str = BACKGROUND_COLOR
    shapes: list[Shape] = field(default_factory=list)
    tiles: list[tuple[int, int, "Canvas"]] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)

    def add_tile(self, x: float, y: float, tile: "Canvas") -> None:
        self.tiles.append((round(x), round(y), tile))

    def render_svg(self) -> Markup:
        """Return SVG that is valid both as a file and inline in HTML."""
        return Markup(
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{self.width}" height="{self.height}" '
            f'viewBox="0 0 {self.width} {self.height}" font-family="system-ui, Helvetica, Arial, sans-serif" '
            f'stroke-linecap="round">{self._render_layers(set())}</svg>'
        )

    def _render_layers(self, embedded_ids: set[str]) -> str:
        """Return the SVG of all layers. `embedded_ids` accumulates the images that later elements may reference."""
        elements = [f'<rect width="{self.width}" height="{self.height}" fill="{self.background}"/>']
        for shape in self.shapes:
            element = shape.render_svg()
            if isinstance(shape, RasterImage):
                if shape.element_id in embedded_ids:
                    element = f'<use href="#{shape.element_id}"/>'
                embedded_ids.add(shape.element_id)
            elements.append(shape.wrap_svg(element))
        for x, y, tile in self.tiles:  # a nested <svg> clips its content
            viewport = f'x="{x}" y="{y}" width="{tile.width}" height="{tile.height}"'
            elements.append(f"<svg {viewport}>{tile._render_layers(embedded_ids)}</svg>")
        elements += [text.render_svg() for text in self.texts]
        return self.wrap_svg("".join(elements))

    @cached_property
    def image(self) -> Image.Image:
        factor = SUPERSAMPLING if self.shapes else 1
        image = Image.new("RGB", (self.width * factor, self.height * factor), self.background)
        for shape in self.shapes:
            shape.draw_on(image)
        image = image.reduce(factor)
        for x, y, tile in self.tiles:
            image.paste(tile.image, (x, y))
        for text in self.texts:
            text.draw_on(image)
        return image

    def render_png(self) -> bytes:
        buffer = io.BytesIO()
        self.image.save(buffer, "PNG", compress_type=zlib.Z_RLE)
        return buffer.getvalue()


def measure_text_width(text: str, size: int) -> int:
    """Return the width of `text` in pixels, plus 20% because a browser's font may be wider than Pillow's."""
    return round(1.2 * _load_font(size).getlength(_replace_unprintable(text)))


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _escape_xml(text: str) -> str:
    """Escape `text`, replacing control characters, most of which XML cannot represent."""
    return str(escape(_replace_unprintable(text)))
