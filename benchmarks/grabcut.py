"""The baseline: OpenCV's GrabCut, initialized with a fixed box."""

from pathlib import Path

import numpy as np

MAX_SIDE = 320
ITERATION_COUNT = 5


def segment_with_grabcut(path: Path) -> np.ndarray:
    """Return the mask [H, W] of the image at `path`, computed at `MAX_SIDE` pixels from a box that is inset by 5%."""
    import cv2  # Only the dev extra installs OpenCV.

    image = cv2.imread(str(path))
    scale = MAX_SIDE / max(image.shape)
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    height, width = resized.shape[:2]
    labels = np.zeros((height, width), np.uint8)
    box = (width // 20, height // 20, width * 9 // 10, height * 9 // 10)
    cv2.setRNGSeed(0)  # GrabCut initializes its mixtures by k-means.
    cv2.grabCut(resized, labels, box, np.zeros((1, 65)), np.zeros((1, 65)), ITERATION_COUNT, cv2.GC_INIT_WITH_RECT)
    return cv2.resize(labels & 1, image.shape[1::-1]) > 0
