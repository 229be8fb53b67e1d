"""Learn and detect on the fake device, and print its log as JSON: `python -m tests.devices.fake_device_job`."""

import dataclasses
import json
import tempfile
from pathlib import Path

import torch

import hcm_torch
from hcm_torch.learning import training_set
from hcm_torch.runs.startup import retain_freed_memory
from tests.api.samples import compute_iou, make_annotation, make_images, make_quick_settings, make_scene
from tests.devices.fake_device import use_fake_gpu


def count_device_calls(log, action):
    """Return the launches and synchronizations of `action`, by call site."""
    log.launches.clear()
    log.synchronizations.clear()
    action()
    return {"launches": dict(log.launches.most_common()), "synchronizations": dict(log.synchronizations.most_common())}


def run_job(checkpoint_path):
    large_scene, _ = make_scene((1200, 700), (20, 0.6, (30, 400)), (21, 2.5, (500, 100)))
    test_images = [large_scene, *make_images(63, first=20)]
    report = {}
    with use_fake_gpu() as log:
        report["default_learning"] = count_device_calls(log, lambda: hcm_torch.learn(make_images(12)))
        training_set.BATCH_SIZE = 12  # The thirteenth image then makes a second batch.
        model = hcm_torch.learn(make_images(13), make_quick_settings())
        report["device"] = str(model.device)
        model.save(checkpoint_path)
        model = hcm_torch.load(checkpoint_path, "cuda")
        search = dataclasses.replace(model.settings.search, count=1)
        landmarks = model.landmarks([make_annotation(0), make_annotation(1)], search)
        gpu_results = model.detect(test_images[:4], search, landmarks)
        model.detect(test_images[1], dataclasses.replace(search, rotation=180, count=2))
        model.proposals(test_images[1])

        model.detect(large_scene)
        report["detect"] = count_device_calls(log, lambda: model.detect(test_images))
        report["learn"] = []
        for triplet_count in 5_000, 20_000:
            settings = make_quick_settings(hcm_torch.Settings.paper())
            settings.bottom_up.triplet_count = triplet_count
            report["learn"].append(
                count_device_calls(log, lambda settings=settings: hcm_torch.learn(make_images(4), settings))
            )
        cpu_results = model.to("cpu").detect(test_images[:4], search)
    report["ious"] = [compute_iou(gpu.mask, cpu.mask) for gpu, cpu in zip(gpu_results, cpu_results, strict=True)]
    print(json.dumps(report | {"errors": sorted(log.errors)}, indent=1))


if __name__ == "__main__":
    retain_freed_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        run_job(Path(directory) / "model.pt")
