"""The report of a training run: the model, the learning stages and the training images."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hcm_torch.data.image_io import ImageSource, get_source_name, read_image
from hcm_torch.errors import PhotoError
from hcm_torch.results import Record, Result, Structure
from hcm_torch.visualization.canvas import Canvas
from hcm_torch.visualization.figures import charts, parses, sketches
from hcm_torch.visualization.figures.layout import (
    add_caption,
    arrange_grid,
    sample_evenly,
    stack_components,
    stack_vertically,
)
from hcm_torch.visualization.figures.proposals import draw_proposals
from hcm_torch.visualization.figures.tree import draw_tree
from hcm_torch.visualization.figures.vocabulary import draw_vocabularies
from hcm_torch.visualization.file_writer import write_figures, write_page
from hcm_torch.visualization.parts import PartHierarchy

MAX_THUMBNAILS = 12  # of excluded images, and of each component with its sketch
MAX_PROPOSAL_CARDS = 18  # in the figure; the page shows the other nodes in a collapsed section
TABLE_HEADER = "Level", "Compositions", "Clusters", "Suspicious coincidence", "Competitive exclusion", "Time"


def write_training_report(
    output_directory: Path,
    *,
    structure: Structure,
    record: Record,
    settings: Mapping[str, Any],
    images: Sequence[ImageSource],
    results: Sequence[Result],
    proposals: tuple[Result, Mapping[str, np.ndarray]] | None,
    model_saved: bool = True,
) -> list[Path]:
    """Write `report.html` and `figures/` under `output_directory`, and return the written paths.

    `settings` is the nested dictionary of the model's settings. `images` are all inputs of learning, and `results`
    the best parse in some of them. `proposals` is one result with each node's proposals [k, 3] (x, y, score) in that
    image. If `record.refusal` is set, the page says that the model was forced (`model_saved`) or refused.
    """
    parts = PartHierarchy(structure)
    selected_root = settings["learn"]["root"]
    prefix = _find_common_directory([get_source_name(image) for image in images])
    scenes = [parses.Scene.from_result(result) for result in results]
    pairs = [parses.draw_parses_and_mask(parts, scene) for scene in scenes]
    roots = [sketches.draw_root(root, index == selected_root) for index, root in enumerate(record.roots)]
    root_captions = [f"learn.root={index}, score {root.score:.2f}" for index, root in enumerate(record.roots)]
    components = parts.split_components()
    panels = stack_components([sketches.draw_model_panels(component) for component in components])
    table = _format_table_2(record)
    upper_proposals, lower_proposals = _draw_proposal_figures(parts, *proposals) if proposals else (None, None)
    sample_parses = [parses.draw_parses(parts, scene) for scene in sample_evenly(scenes, 8)]
    figures = {
        "model": stack_vertically(panels, arrange_grid(sample_parses, 4, gap=5)),
        "parses": arrange_grid(sample_evenly(pairs, 12), 2, gap=12),
        "hierarchy": stack_components([draw_tree(component) for component in components]),
        **({"proposals": upper_proposals} if upper_proposals else {}),
        "vocabulary": stack_components(
            [draw_vocabularies(component.vocabularies) for component in record.components or [record]]
        ),
        "table": charts.draw_table(TABLE_HEADER, table),
        "roots": arrange_grid(
            [add_caption(tile, caption) for tile, caption in zip(roots, root_captions, strict=True)], 6
        ),
    }
    cards = [
        {"name": result.name.removeprefix(prefix), "detections": result.detections, "canvas": pair}
        for result, pair in zip(results, pairs, strict=True)
    ]
    page = write_page(
        "training.html",
        output_directory,
        parts=parts,
        refusal=record.refusal,
        model_saved=model_saved,
        record=record,
        figures=figures,
        panels=panels,
        cards=cards,
        components=_describe_components(components, record, images, prefix) if len(components) > 1 else [],
        lower_proposals=lower_proposals,
        header=TABLE_HEADER,
        table=table,
        roots=list(zip(record.roots, roots, strict=True)),
        selected_root=selected_root,
        excluded_images=_describe_excluded_images(record, images, prefix),
        settings=list(_flatten_settings(settings)),
    )
    return [page, *write_figures(figures, output_directory / "figures")]


def write_refusal_report(output_directory: Path, reason: str) -> list[Path]:
    """Write the `report.html` of a training run that built no model, and return the written paths."""
    return [write_page("refusal.html", output_directory, parts=None, refusal=reason, model_saved=False)]


def _draw_proposal_figures(
    parts: PartHierarchy, result: Result, proposals: Mapping[str, np.ndarray]
) -> tuple[Canvas, Canvas | None]:
    """Return the proposal figure of the upper nodes, and that of the remaining nodes if there are any."""
    structure = parts.structure
    nodes = [node for node, node_id in enumerate(structure.ids) if node_id in proposals]
    lowest_part = min(set(parts.colored_parts).intersection(nodes), default=parts.root)
    nodes.sort(key=lambda node: -structure.level[node])
    upper_nodes = [node for node in nodes if node >= lowest_part][:MAX_PROPOSAL_CARDS]
    lower_nodes = [node for node in nodes if node not in upper_nodes]
    upper_figure = draw_proposals(parts, result, proposals, upper_nodes)
    lower_figure = draw_proposals(parts, result, proposals, lower_nodes) if lower_nodes else None
    return upper_figure, lower_figure


def _format_table_2(record: Record) -> list[list[str]]:
    rows = []
    for vocabulary in record.vocabularies:
        counts = vocabulary.compositions, vocabulary.clusters, vocabulary.after_coincidence
        cells = [f"{count:,}" if vocabulary.level else "" for count in counts]  # edgelets are not composed
        rows.append([str(vocabulary.level), *cells, f"{vocabulary.after_exclusion:,}", f"{vocabulary.seconds:.2f} s"])
    return rows


def _describe_components(
    components: Sequence[PartHierarchy], record: Record, images: Sequence[ImageSource], prefix: str
) -> list[dict[str, Any]]:
    """Return each component's sketch, the names of its training images, and thumbnails of a sample of them."""
    sources = {get_source_name(image): image for image in images}
    return [
        {
            "sketch": sketches.draw_sketch(parts, 188, 141),
            "names": [name.removeprefix(prefix) for name in sorted(component.used)],
            "thumbnails": [
                (name.removeprefix(prefix), thumbnail)
                for name in sample_evenly(sorted(component.used), MAX_THUMBNAILS - 1)
                if name in sources and (thumbnail := _read_thumbnail(sources[name]))
            ],
        }
        for parts, component in zip(components, record.components, strict=True)
    ]


def _describe_excluded_images(
    record: Record, images: Sequence[ImageSource], prefix: str
) -> list[tuple[str, str, Canvas | None]]:
    """Return each excluded image's name, reason and, for the first `MAX_THUMBNAILS`, a thumbnail.

    Rare reasons come first, so that a large unsampled remainder does not take all thumbnails.
    """
    sources = {get_source_name(image): image for image in images}
    reason_counts = Counter(record.left_out.values())
    reasons = sorted(record.left_out.items(), key=lambda item: reason_counts[item[1]])
    thumbnails = {name: _read_thumbnail(sources[name]) for name, _ in reasons[:MAX_THUMBNAILS] if name in sources}
    return [
        (name.removeprefix(prefix), reason.replace(f" {prefix}", " "), thumbnails.get(name)) for name, reason in reasons
    ]


def _read_thumbnail(image: ImageSource) -> Canvas | None:
    try:
        return parses.draw_thumbnail(read_image(image, parses.TILE_WIDTH).pixels)
    except PhotoError:  # the page already gives this error as the reason for the exclusion
        return None


def _find_common_directory(names: list[str]) -> str:
    prefix = os.path.commonprefix(names)  # noqa: RUF071 (commonpath normalizes the names, and rejects some)
    return prefix[: prefix.rfind(os.sep) + 1]


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
