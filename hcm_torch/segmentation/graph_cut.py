"""The exact minimum cut. This is the only module that imports PyMaxflow, and it does not import torch."""

import maxflow
import numpy as np


def solve_graph_cut(terms: np.ndarray) -> np.ndarray:
    """Return the foreground mask [H, W] of minimum energy.

    `terms` [3, H, W] holds the foreground log-odds and the pairwise costs to the right and lower neighbors.
    """
    log_odds, right_costs, lower_costs = terms.astype(np.float64)
    graph = maxflow.Graph[float](log_odds.size, 2 * log_odds.size)
    nodes = graph.add_grid_nodes(log_odds.shape)
    graph.add_edges(nodes[:, :-1], nodes[:, 1:], right_costs[:, :-1], right_costs[:, :-1])
    graph.add_edges(nodes[:-1], nodes[1:], lower_costs[:-1], lower_costs[:-1])
    graph.add_grid_tedges(nodes, np.maximum(-log_odds, 0), np.maximum(log_odds, 0))
    graph.maxflow()
    mask: np.ndarray = graph.get_grid_segments(nodes)
    return mask
