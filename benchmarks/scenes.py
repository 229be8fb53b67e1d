"""Augmented images with ground truth. A scene is an RGBA image whose alpha channel holds the instance ids."""

import random

import numpy as np
from PIL import Image, ImageOps, ImageStat

from hcm_torch.data.dataset import Sample

SIDE = 384


def load_scene(sample: Sample) -> Image.Image:
    scene = ImageOps.contain(Image.open(sample.path).convert("RGB"), (SIDE, SIDE))
    ids = sample.load_ground_truth().clip(0) if sample.load_ground_truth else np.zeros((1, 1))
    scene.putalpha(Image.fromarray(ids.astype(np.uint8)).resize(scene.size, Image.Resampling.NEAREST))
    return scene


def split_scene(scene: Image.Image) -> tuple[Image.Image, Image.Image]:
    """Return the image and its ids, which must be resampled separately because Pillow premultiplies by alpha."""
    return scene.convert("RGB"), scene.getchannel("A")


def _merge_scene(image: Image.Image, ids: Image.Image) -> Image.Image:
    return Image.merge("RGBA", (*image.convert("RGB").split(), ids))


def _rescale_scene(scene: Image.Image, factor: float) -> Image.Image:
    size = (int(scene.width * factor), int(scene.height * factor))
    image, ids = split_scene(scene)
    return _merge_scene(image.resize(size), ids.resize(size, Image.Resampling.NEAREST))


def convert_to_gray(scene: Image.Image) -> Image.Image:
    image, ids = split_scene(scene)
    return _merge_scene(image.convert("L"), ids)


def rotate_randomly(scene: Image.Image, max_degrees: float, rng: random.Random) -> Image.Image:
    """Mirror with probability 0.5, and rotate by up to `max_degrees`, padding with the image's median color."""
    image, ids = split_scene(rng.choice([scene, ImageOps.mirror(scene)]))
    angle = rng.uniform(-max_degrees, max_degrees)
    image = image.rotate(angle, Image.Resampling.BILINEAR, expand=True, fillcolor=tuple(ImageStat.Stat(image).median))
    return _merge_scene(image, ids.rotate(angle, expand=True))


def paste_randomly(scene: Image.Image, backgrounds: list[Image.Image], rng: random.Random) -> Image.Image:
    """Mirror with probability 0.5, scale by 0.5 to 0.75, and paste at a random position on one of `backgrounds`."""
    canvas = _merge_scene(rng.choice(backgrounds).convert("RGB").resize((SIDE, SIDE)), Image.new("L", (SIDE, SIDE)))
    inset = _rescale_scene(rotate_randomly(scene, 0, rng), rng.uniform(0.5, 0.75))
    canvas.paste(inset, (rng.randint(0, SIDE - inset.width), rng.randint(0, SIDE - inset.height)))
    return canvas


def concatenate_scenes(scenes: list[Image.Image]) -> Image.Image:
    """Concatenate `scenes` horizontally at one height, each with a distinct instance id."""
    panels = [np.array(_rescale_scene(scene, (SIDE // 2 + 0.5) / scene.height)) for scene in scenes]
    for instance_id, panel in enumerate(panels, 1):
        panel[..., 3] *= instance_id
    return Image.fromarray(np.concatenate(panels, 1))
