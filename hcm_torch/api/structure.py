"""A model's components as the one tree that users see."""

from dataclasses import dataclass

import numpy as np
import torch

from hcm_torch.detection.mixture import LearnedParameters, pad_to_frame
from hcm_torch.model.tree_union import join_trees
from hcm_torch.results import Structure


def build_structure(parameters: LearnedParameters) -> Structure:
    """Return the tree of `parameters` in its reference state."""
    components = parameters.components
    union = join_trees([component.tree for component in components])
    tree = union.tree
    height, width = parameters.frame
    parents, _, alternatives = tree.get_parent_indices().cpu().numpy().T
    node_components = np.full(len(parents), -1)
    for index, nodes in enumerate(union.node_indices):
        node_components[nodes.cpu().numpy()] = index
    shape_priors = [pad_to_frame(component.segmentation.shape_prior[0], parameters.frame) for component in components]
    silhouettes = torch.cat(shape_priors).cpu().numpy()
    return Structure(
        ids=[f"{level}.{index}" for level, size in enumerate(tree.level_sizes) for index in range(size)],
        level=np.repeat(np.arange(len(tree.level_sizes)), tree.level_sizes),
        parent=parents,
        alternative=alternatives,
        state=tree.reference_state.cpu().numpy() * (1, 1, 180 / np.pi, 1) + (width / 2, height / 2, 0, 0),
        top_down=tree.added_top_down.cpu().numpy(),
        silhouette=silhouettes.max(0),
        concept=tree.concepts.cpu().numpy(),
        component=node_components,
        component_silhouettes=silhouettes,
    )


@dataclass(frozen=True)
class ComponentNodes:
    """Converts the node values of one component's parses to those of the whole tree."""

    sources: np.ndarray  # [node] the component's node whose state each node has: itself, or else the component's root
    is_own: np.ndarray  # [node] whether the node belongs to the component

    @classmethod
    def from_structure(cls, structure: Structure, component: int) -> "ComponentNodes":
        is_own = structure.component == component
        return cls(np.where(is_own, is_own.cumsum() - 1, -1), is_own)

    def expand_state(self, state: np.ndarray) -> np.ndarray:
        """Return a copy [node, 4] of the component's `state`."""
        return state[self.sources]

    def expand_presence(self, present: np.ndarray) -> np.ndarray:
        """Return [node], which is false in other components. The root is present if the component's root is."""
        expanded: np.ndarray = present[self.sources] & self.is_own
        expanded[-1] = present[-1]
        return expanded

    def expand_energy(self, energy: np.ndarray) -> np.ndarray:
        """Return [term, node], which is zero outside the component."""
        return np.where(self.is_own, energy[:, self.sources], 0)
