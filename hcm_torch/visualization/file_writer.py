"""Write HTML pages and figures to files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from hcm_torch.files import write_atomically
from hcm_torch.visualization.canvas import Canvas
from hcm_torch.visualization.figures.layout import add_margin


def write_page(template_name: str, output_directory: Path, **values: Any) -> Path:
    """Render a template to `output_directory/report.html`. All `values` except a canvas's SVG are HTML-escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hcm_torch.visualization"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template_name).render(values)
    content = page.encode(errors="replace")  # a file name need not be valid Unicode
    return _write_file(output_directory / "report.html", content)


def write_figures(figures: Mapping[str, Canvas], directory: Path) -> list[Path]:
    """Write each figure as `directory/NAME.png` and `directory/NAME.svg`, and return the paths."""
    paths = []
    for name, figure in figures.items():
        canvas = add_margin(figure)
        paths.append(_write_file(directory / f"{name}.png", canvas.render_png()))
        paths.append(_write_file(directory / f"{name}.svg", canvas.render_svg().encode()))
    return paths


def _write_file(path: Path, content: bytes) -> Path:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    return path
