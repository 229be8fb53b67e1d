"""The parameters of a model with several components: one for each view or kind of object."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hcm_torch.detection.parameters import ModelParameters
from hcm_torch.features.interface import FeatureExtractor
from hcm_torch.model.tree import Tree
from hcm_torch.model.tree_union import join_trees
from hcm_torch.ops.batch import TensorContainer
from hcm_torch.ops.transforms import Size


@dataclass(frozen=True)
class MixtureParameters(TensorContainer):
    """Two or more components, which have the same features and background statistics."""

    components: tuple[ModelParameters, ...]

    @cached_property
    def tree(self) -> Tree:
        """The components' trees as the alternatives of one root."""
        return join_trees([component.tree for component in self.components]).tree

    @property
    def features(self) -> FeatureExtractor:
        return self.components[0].features

    @property
    def frame(self) -> Size:
        """The smallest frame that contains the components' frames, with all centers at its own."""
        heights, widths = zip(*(component.frame for component in self.components), strict=True)
        return max(heights), max(widths)

    @property
    def device(self) -> torch.device:
        return self.components[0].device

    def map(self, function: Callable[[Tensor], Tensor]) -> "MixtureParameters":
        return MixtureParameters(tuple(component.map(function) for component in self.components))


LearnedParameters = ModelParameters | MixtureParameters


def join_components(components: Sequence[ModelParameters]) -> LearnedParameters:
    """Return the parameters of a model with `components`. A single component is its own model."""
    return components[0] if len(components) == 1 else MixtureParameters(tuple(components))


def pad_to_frame(maps: Tensor, frame: Size) -> Tensor:
    """Return `maps` [..., H, W] of a component's frame in the center of the larger `frame`, padded with zeros."""
    top = (frame[0] - maps.shape[-2]) // 2
    left = (frame[1] - maps.shape[-1]) // 2
    return torch.nn.functional.pad(maps, (left, left, top, top))
