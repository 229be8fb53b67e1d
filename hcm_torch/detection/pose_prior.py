"""A prior on an instance's orientation and size, from those in the training images.

False matches are as often mirrored or tilted as not, and most of them are small.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from hcm_torch.ops.transforms import get_angle, get_scale, is_mirrored

LOG_ODDS_WEIGHT = 0.12  # raw score per unit of log-odds
FULL_TILT_DEGREES = 15.0
SIZE_WEIGHT = 0.6  # raw score per unit of log scale
MAX_SIZE_DEFICIT = 0.6  # in log scale, beyond which a smaller instance is no less probable
TYPICAL_SCALE_QUANTILE = 0.25


def compute_rarity(flags: Tensor) -> float:
    """Return, in raw score, the log-odds against a property of the images, from their `flags` [image]."""
    count = int(flags.sum())
    return LOG_ODDS_WEIGHT * math.log((len(flags) - count + 1) / (count + 1))


def _compute_tilt(poses: Tensor) -> Tensor:
    return (get_angle(poses).rad2deg().abs() / FULL_TILT_DEGREES).clamp_max(1)


@dataclass(frozen=True)
class PosePrior:
    """Penalties in raw score."""

    mirror_penalty: float
    tilt_penalty: float  # of an angle of `FULL_TILT_DEGREES` or more
    size_penalty: float  # per unit of log scale below `typical_scale`
    typical_scale: float

    @classmethod
    def fit(cls, poses: Tensor, weight: float) -> "PosePrior":
        """Return `weight` times the prior of the training images' `poses` [image, 2, 3]."""
        poses = poses.cpu()
        return cls(
            mirror_penalty=weight * max(compute_rarity(is_mirrored(poses)), 0),
            tilt_penalty=weight * max(compute_rarity(_compute_tilt(poses) > 0.5), 0),
            size_penalty=weight * SIZE_WEIGHT,
            typical_scale=float(get_scale(poses).quantile(TYPICAL_SCALE_QUANTILE)),
        )

    def compute_penalties(self, poses: Tensor, any_angle: bool) -> Tensor:
        """Return the penalties [view] of `poses` [view, 2, 3] in image coordinates."""
        size_deficits = (self.typical_scale / get_scale(poses)).log().clamp(0, MAX_SIZE_DEFICIT)
        penalties = self.mirror_penalty * is_mirrored(poses) + self.size_penalty * size_deficits
        return penalties if any_angle else penalties + self.tilt_penalty * _compute_tilt(poses)
