from dataclasses import replace

from PIL import Image

import hcm_torch
from hcm_torch.data.demo import make_demo_image
from hcm_torch.runs.training_report import write_model_report
from hcm_torch.visualization.parts import PartHierarchy


def test_a_part_has_the_same_color_in_the_whole_tree_and_in_its_component(mixture_checkpoint):
    parts = PartHierarchy(hcm_torch.load(mixture_checkpoint).structure)
    colors = {node_id: parts.get_color(node) for node, node_id in enumerate(parts.structure.ids)}
    for component in parts.split_components():
        component_colors = [component.get_color(node) for node in range(component.root + 1)]
        assert component_colors == [colors[node_id] for node_id in component.structure.ids]
        assert len(set(component_colors)) > 3


def test_training_report_shows_each_component_with_its_images(mixture_checkpoint, tmp_path):
    model = hcm_torch.load(mixture_checkpoint)
    paths = [str(tmp_path / name) for name in ("first.png", "second.png")]
    for index, path in enumerate(paths):
        Image.fromarray(make_demo_image(index)[0]).save(path)
    records = tuple(replace(record, used=[path]) for record, path in zip(model.record.components, paths, strict=True))
    model.record = replace(model.record, used=paths, components=records)
    write_model_report(model, paths, tmp_path)
    section = (tmp_path / "report.html").read_text("utf-8").partition('id="components"')[2].partition("</section>")[0]
    introduction, first, second = section.split("<h3>")
    assert "classes=[NAME0,NAME1]" in introduction
    for text, own_name, other_name in (first, "first.png", "second.png"), (second, "second.png", "first.png"):
        assert text.count("<figure") == 2
        assert own_name in text
        assert other_name not in text
