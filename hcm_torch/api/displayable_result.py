"""The type of the results that the API returns. Worker processes unpickle it, so it does not import torch."""

from hcm_torch.results import Result


class DisplayableResult(Result):
    """A `Result` that a notebook displays as an image."""

    def _repr_png_(self) -> bytes:
        from hcm_torch.visualization.notebook import render_result_png  # Only notebooks need it.

        return render_result_png(self)
