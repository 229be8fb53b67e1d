"""The settings that users can change, each with its default and its valid range."""

import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

from hcm_torch.errors import HcmError

MIN_TRAINING_IMAGES = 4
MAX_DETECTIONS = 10_000


def _define_setting(default: Any, description: str, is_valid: Callable[[Any], bool]) -> Any:
    """Return a dataclass field whose values must satisfy `is_valid`; `description` states the valid range."""
    return field(default=default, metadata={"range": description, "is_valid": is_valid})


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _define_integer(default: int | None, low: int, high: int) -> Any:
    """A setting whose default is None may also be unset."""
    description = f"an integer from {low} to {high}" + (", or null" if default is None else "")
    return _define_setting(
        default, description, lambda value: (_is_integer(value) and low <= value <= high) or value is default is None
    )


def _define_number(default: float | None, low: float, high: float) -> Any:
    def is_valid(value: Any) -> bool:
        if value is default is None:
            return True
        return isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high

    return _define_setting(
        default, f"a number from {low:g} to {high:g}" + (", or null" if default is None else ""), is_valid
    )


def _define_flag(default: bool) -> Any:
    return _define_setting(default, "true or false", lambda value: isinstance(value, int) and value in (0, 1))


def _define_text(default: str | None) -> Any:
    return _define_setting(
        default,
        "a non-empty string" + (", or null" if default is None else ""),
        lambda value: (isinstance(value, str) and bool(value)) or value is default is None,
    )


def _are_block_numbers(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and all(_is_integer(block) and block >= 1 for block in value)


@dataclass
class EvidenceSettings:
    """The source of features."""

    name: str = _define_text("edges")  # edges, dinov2, or a name given to `register_evidence`
    backbone: str = _define_text("facebook/dinov2-small")  # a name on the Hugging Face hub, or a directory
    blocks: tuple[int, ...] = _define_setting((8, 12), "a list of block numbers from 1", _are_block_numbers)
    revision: str | None = _define_text(None)  # of the weights on the hub; learning records the one that it used


@dataclass
class SearchSettings:
    """The poses that are searched, and the detections that are reported."""

    rotation: float = _define_number(20.0, 0, 180)  # degrees in either direction; 180 is any angle
    mirror: bool = _define_flag(True)  # also search mirror images
    count: int | None = _define_integer(None, 1, MAX_DETECTIONS)  # report this many, whatever their scores
    threshold: float = _define_number(0.5, 0, 1)  # minimum score of a detection
    # Minimum object length over the image's longer side. Unset: 120 pixels, but from 1/12 to 1/5 of that side.
    smallest: float | None = _define_number(None, 0.03, 1)
    max_object_size: float = _define_number(1.25, 0.03, 2)  # maximum of that ratio; above 1 the object is cropped
    max_detections: int = _define_integer(1000, 1, MAX_DETECTIONS)  # in one image


@dataclass
class EdgeSettings:
    """The edgelets of equation 3."""

    color: bool = _define_flag(True)  # gradients of color, or of lightness alone
    orientations: int = _define_integer(8, 3, 16)


@dataclass
class BottomUpSettings:
    """The bottom-up process (section 4.1)."""

    triplet_count: int = _define_integer(120_000, 1000, 10_000_000)  # compositions sampled on each level
    candidates: int = _define_integer(3000, 1, 100_000)  # clusters parsed on each level
    vocabulary: int = _define_integer(100, 1, 2000)  # maximum number of concepts on a level
    min_image_fraction: float = _define_number(0.6, 0.05, 1)  # of the images that must contain a concept
    prior_variance: float = _define_number(0.01, 1e-4, 100)  # β of the prior on σ in equation 7


@dataclass
class SegmentSettings:
    """Segmentation (section 5)."""

    basic: bool = _define_flag(False)  # the paper's method: one mean boundary and one color model per image


@dataclass
class LearnSettings:
    """Structure learning (section 4)."""

    root: int = _define_integer(0, 0, 100)  # index of the object hypothesis to use; 0 is the best
    most_photos: int = _define_integer(1000, MIN_TRAINING_IMAGES, 1_000_000)  # a larger set is sampled
    finalists: int = _define_integer(1, 1, 20)  # maximum number of hypotheses that are refined before one is chosen
    max_components: int = _define_integer(6, 1, 10)  # views or kinds of object that the model may have
    refuse: bool = _define_flag(True)  # raise NoObjectError if the images have no common object
    seed_count: int = _define_integer(250, 10, 10_000)  # initial windows of template mining
    hypothesis_count: int = _define_integer(3, 1, 50)  # mined templates that are developed into hypotheses
    alignment_iterations: int = _define_integer(4, 1, 50)  # of co-segmentation and alignment for each hypothesis
    refinement_iterations: int = _define_integer(3, 1, 50)  # of parsing and fitting
    horizontal_weight: float = _define_number(0.2, 1e-4, 10)  # of equation 4 relative to equation 3

    coincidence: bool = _define_flag(True)  # prune by suspicious coincidence
    exclusion: bool = _define_flag(True)  # prune by competitive exclusion
    top_down: bool = _define_flag(True)  # extend the root top-down
    itv: bool = _define_flag(True)  # use the horizontal term
    use_object_discovery: bool = _define_flag(True)  # align the images by template mining first
    use_alternatives: bool = _define_flag(True)  # let a part have alternatives
    use_articulation: bool = _define_flag(True)  # search each part's angle and scale, and not only its position
    use_random_vocabulary: bool = _define_flag(False)  # an ablation: random compositions in place of learned concepts


# The paper's choices, as changes to the defaults.
PAPER_OVERRIDES: dict[str, dict[str, Any]] = {
    "edges": {"color": False, "orientations": 4},
    "bottom_up": {"min_image_fraction": 0.9},
    "learn": {
        "refuse": False,
        "use_object_discovery": False,
        "hypothesis_count": 8,
        "max_components": 1,
        "use_alternatives": False,
        "horizontal_weight": 1.0,
        "refinement_iterations": 6,  # Without object discovery, these iterations learn the shape prior.
    },
    "search": {"count": 1, "mirror": False},
    "segment": {"basic": True},
}


@dataclass
class Settings:
    """All settings of learning and detection."""

    seed: int = _define_integer(0, -(2**63), 2**63 - 1)
    learn: LearnSettings = field(default_factory=LearnSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    edges: EdgeSettings = field(default_factory=EdgeSettings)
    bottom_up: BottomUpSettings = field(default_factory=BottomUpSettings)
    segment: SegmentSettings = field(default_factory=SegmentSettings)
    evidence: EvidenceSettings = field(default_factory=EvidenceSettings)

    @classmethod
    def paper(cls) -> "Settings":
        """Return the settings of `learn=paper`."""
        defaults = cls()
        groups = {name: replace(getattr(defaults, name), **values) for name, values in PAPER_OVERRIDES.items()}
        return replace(defaults, **groups)


def iterate_settings(group: Any, prefix: str = "") -> Iterator[tuple[str, Any, Field[Any]]]:
    """Yield the dotted key, the value and the field of every setting in the dataclass `group`."""
    for definition in fields(group):
        value = getattr(group, definition.name)
        if is_dataclass(value):
            yield from iterate_settings(value, f"{prefix}{definition.name}.")
        else:
            yield prefix + definition.name, value, definition


def _convert_to_builtins(value: Any) -> Any:
    """Return a copy of `value` in which NumPy scalars, paths and sequences are Python scalars, strings and tuples."""
    if is_dataclass(value) and not isinstance(value, type):
        if unknown := set(vars(value)) - {definition.name for definition in fields(value)}:
            raise HcmError(f"{type(value).__name__} has no setting {min(unknown)!r}; CHANGELOG.md lists renamed keys")
        return replace(value, **{name: _convert_to_builtins(item) for name, item in vars(value).items()})
    if hasattr(value, "tolist"):
        value = np.asarray(value).tolist()
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    return tuple(map(_convert_to_builtins, value)) if isinstance(value, list | tuple) else value


def validate_settings(settings: Settings) -> Settings:
    """Return a copy of `settings` with built-in types only. Raises HcmError for a value outside its range."""
    converted: Settings = _convert_to_builtins(settings)
    for key, value, definition in iterate_settings(converted):
        if "is_valid" not in definition.metadata:
            raise HcmError(f"{key}={value!r} is invalid: expected a group of settings")
        if not definition.metadata["is_valid"](value):
            raise HcmError(f"{key}={value} is invalid: expected {definition.metadata['range']}")
    search = converted.search
    if search.smallest is not None and search.max_object_size < search.smallest:
        raise HcmError(
            f"search.max_object_size={search.max_object_size} is invalid: "
            f"expected at least search.smallest={search.smallest}"
        )
    return converted


def validate_search(search: SearchSettings) -> SearchSettings:
    """Apply `validate_settings` to the group `search` alone."""
    return validate_settings(Settings(search=search)).search
