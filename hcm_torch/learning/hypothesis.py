"""Hypotheses of what the object is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hcm_torch.ops.batch import TensorBatch


@dataclass(frozen=True, eq=False)
class ObjectHypothesis:
    """A recurring shape, and its pose in each image of the primary batch."""

    poses: Tensor  # [image, 2, 3]
    weights: Tensor  # [image]
    shape_prior: Tensor  # [1, 1, H, W]
    score: float = 0.0
    border_weight: float = 0.0  # of the geodesic distance to the frame's border, in the cuts that develop it
    objectness_weight: float = 1.0  # from 0 to 1, of objectness in its template and its score
    template_score: float = math.inf  # the images' mean leave-one-out score, where it is known


@dataclass(frozen=True)
class HypothesisBatch(TensorBatch):
    """Hypotheses that are developed together. The fields are those of `ObjectHypothesis`."""

    poses: Tensor  # [hypothesis, image, 2, 3]
    weights: Tensor  # [hypothesis, image]
    shape_priors: Tensor  # [hypothesis, 1, side, side] concentric with each frame, and at least as large
    frames: Tensor  # [hypothesis, 2] width and height in pixels
    border_weights: Tensor  # [hypothesis]
    objectness_weights: Tensor  # [hypothesis]
    scores: Tensor  # [hypothesis]
    template_scores: Tensor  # [hypothesis]

    @classmethod
    def from_shapes(
        cls,
        poses: Tensor,
        weights: Tensor,
        shape_priors: Tensor,
        frames: Tensor,
        border_weight: float = 0.0,
        objectness_weight: float = 1.0,
    ) -> "HypothesisBatch":
        """Return hypotheses that have no scores yet."""
        values = (border_weight, objectness_weight, 0.0, math.inf)
        return cls(poses, weights, shape_priors, frames, *(poses.new_full((len(poses),), value) for value in values))

    def get_views(self) -> tuple[Tensor, Tensor]:
        """Return the poses [image, hypothesis, 2, 3] and weights [image, hypothesis], as `ImageBatch` samples them."""
        return self.poses.transpose(0, 1).contiguous(), self.weights.T

    def split_hypotheses(self) -> list[ObjectHypothesis]:
        """Return each hypothesis with its shape prior cropped to its frame."""
        side = self.shape_priors.shape[-1]
        columns = [*self.frames.T, self.scores, self.border_weights, self.objectness_weights, self.template_scores]
        hypotheses = []
        for index, (width, height, *values) in enumerate(torch.stack(columns, 1).tolist()):
            left, top = int(side - width) // 2, int(side - height) // 2
            shape_prior = self.shape_priors[index : index + 1, :, top : side - top, left : side - left]
            hypotheses.append(ObjectHypothesis(self.poses[index], self.weights[index], shape_prior, *values))
        return hypotheses
