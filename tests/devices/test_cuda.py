import numpy as np
import pytest
import torch

import hcm_torch
from tests.api.samples import compute_demo_iou, compute_iou, make_images

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def test_cuda_and_cpu_masks_agree(checkpoint):
    images = make_images(64, first=12)
    cpu, cuda = (hcm_torch.load(checkpoint, device).detect(images) for device in ("cpu", "cuda"))
    assert np.mean([bool(result.detections) for result in cpu]) > 0.9
    ious = [compute_iou(a.mask, b.mask) if a.detections or b.detections else 1 for a, b in zip(cpu, cuda, strict=True)]
    print(f"Mean mask IoU of CUDA against the CPU: {np.mean(ious):.4f}")
    assert np.mean(ious) >= 0.99


def test_model_learned_on_cuda_works_on_the_cpu():
    model = hcm_torch.learn(make_images(12), device="cuda")
    assert model.device.type == "cuda"
    assert compute_demo_iou(model.to("cpu")) > 0.75
