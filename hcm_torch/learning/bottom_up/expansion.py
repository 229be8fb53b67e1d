"""Conversion of vocabularies to the nested nodes that the top-down process edits."""

import torch

from hcm_torch.features.edgelets import STRIDE
from hcm_torch.learning.bottom_up.concepts import Concepts
from hcm_torch.model.tree_builder import Node
from hcm_torch.ops.transforms import Size


def expand_vocabularies(vocabularies: list[Concepts], size: Size) -> list[list[Node]]:
    """Return the concepts of aligned `vocabularies`, by level from 1, as trees in a frame of `size` cells.

    Trees share the nodes of common concepts, so a tree must be copied before it is edited.
    """
    levels: list[list[Node]] = []
    for concepts in vocabularies[1:]:
        cells = (concepts.offsets + concepts.anchors[:, None]).flatten(1)
        rows = torch.cat([concepts.children, cells, concepts.itv_shift, concepts.itv_variance], 1).tolist()
        nodes = []
        for index, row in enumerate(rows):
            children = [int(child) for child in row[:3]]
            if levels:
                slots = [[levels[-1][child]] for child in children]
            else:
                xs = [STRIDE * (x - (size[1] - 1) / 2) for x in row[3:9:2]]
                ys = [STRIDE * (y - (size[0] - 1) / 2) for y in row[4:9:2]]
                slots = [[Node(x=x, y=y, channel=channel)] for x, y, channel in zip(xs, ys, children, strict=True)]
            nodes.append(Node(slots, concept=index, cluster_moments=tuple(row[9:])))
        levels.append(nodes)
    return levels
