"""Graph cuts for batches of tensors: by PyMaxflow on the CPU, and by the tensor solver on CUDA."""

import numpy as np
import torch
from torch import Tensor

from hcm_torch.ops.connected_components import remove_small_components
from hcm_torch.ops.workers import start_worker_pool
from hcm_torch.segmentation.graph_cut import solve_graph_cut
from hcm_torch.segmentation.tensor_cut import solve_tensor_cut


class GraphCutSolver:
    """PyMaxflow holds the GIL, so it uses further cores through `process_count` worker processes."""

    def __init__(self, process_count: int = 0) -> None:
        self.process_count = process_count
        self.pool = start_worker_pool(process_count)  # loky keeps a pool for each thread that requests one.

    def __call__(self, log_odds: Tensor, pairwise_costs: Tensor, min_component_ratio: float) -> Tensor:
        """Return the masks [view, 1, H, W] of minimum energy for `log_odds` and `pairwise_costs` [view, 2, H, W].

        Connected components with less than `min_component_ratio` of the largest one's area are removed.
        """
        terms = torch.cat([log_odds, pairwise_costs], 1).half()
        masks = solve_tensor_cut(terms) if terms.is_cuda else self._solve_exactly(terms)
        if min_component_ratio:
            masks = remove_small_components(masks, min_component_ratio)
        return masks[:, None].float()

    def _solve_exactly(self, terms: Tensor) -> Tensor:
        arrays = terms.cpu().numpy()
        if self.pool:
            masks = self.pool.map(solve_graph_cut, arrays, chunksize=-(-len(arrays) // self.process_count))
        else:
            masks = map(solve_graph_cut, arrays)
        return torch.from_numpy(np.stack(list(masks))).to(terms.device)
