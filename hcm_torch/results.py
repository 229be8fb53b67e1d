"""The results of learning and detection, as NumPy arrays and plain values.

Image coordinates are pixels of the image as a viewer shows it, from the top left corner of the first pixel.
Model coordinates are pixels of `Structure.silhouette`, likewise. Angles are degrees from +x towards +y.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Structure:
    """The learned tree in its reference state. Nodes are ordered by level: the leaves first, the root last."""

    ids: list[str]  # "level.index", such as "3.1"; leaves are level 0
    level: np.ndarray  # [node]
    parent: np.ndarray  # [node] index of the parent; -1 for the root
    alternative: np.ndarray  # [node] 0, or which further alternative for its parent's slot the node is
    state: np.ndarray  # [node, 4] x, y, angle, scale in model coordinates; a leaf's angle runs along its edge
    top_down: np.ndarray  # [node] whether top-down extension added it
    silhouette: np.ndarray  # [height, width] foreground probability
    # [node] index in its component's `vocabularies[level]`, or a leaf's evidence channel; -1 if there is no record
    concept: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    # [node] the component that a node belongs to; -1 for a root whose alternatives are several components
    component: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    # [component, height, width] each component's foreground probability; `silhouette` is their maximum
    component_silhouettes: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 0), np.float32))

    @property
    def component_count(self) -> int:
        return max(len(self.component_silhouettes), 1)

    @property
    def leaf_count(self) -> int:
        return int((self.level == 0).sum())

    def select_component(self, index: int) -> "Structure":
        """Return the subtree of component `index` as a structure of its own. Its nodes keep their ids and states."""
        if index not in range(self.component_count):
            raise IndexError(f"component {index} is out of range: expected 0 to {self.component_count - 1}")
        if self.component_count == 1:
            return self
        nodes = np.flatnonzero(self.component == index)
        return Structure(
            ids=[self.ids[node] for node in nodes],
            level=self.level[nodes],
            parent=np.append(np.searchsorted(nodes, self.parent[nodes[:-1]]), -1),
            alternative=np.append(self.alternative[nodes[:-1]], 0),
            state=self.state[nodes],
            top_down=self.top_down[nodes],
            silhouette=self.component_silhouettes[index],
            concept=self.concept[nodes],
            component=np.zeros_like(nodes),
            component_silhouettes=self.component_silhouettes[index : index + 1],
        )


@dataclass(frozen=True)
class EnergyTerms:
    """Equation 2, node by node. The three arrays add up to the parse's energy."""

    data: np.ndarray  # [node] equation 3, and the cost of what is missing
    horizontal: np.ndarray  # [node] equation 4
    vertical: np.ndarray  # [node] equation 5


@dataclass(frozen=True)
class Detection:
    """One instance of the object."""

    score: float  # 0 to 1, comparable between images and models
    box: tuple[float, float, float, float]  # left, top, right, bottom of its mask
    mirrored: bool
    angle: float
    state: np.ndarray  # [node, 4] x, y, angle, scale in image coordinates; scale is image pixels per model pixel
    present: np.ndarray  # [node] False where a node is missing, or is an alternative that was not chosen
    energy: EnergyTerms
    to_photo: np.ndarray  # [2, 3] similarity from model to image coordinates
    landmarks: dict[str, tuple[float, float]] = field(default_factory=dict)
    landmark_scores: dict[str, float] = field(default_factory=dict)
    landmark_errors: dict[str, float] = field(default_factory=dict)  # expected error in pixels
    given_landmarks: tuple[str, ...] = ()  # labeled on this instance, and returned exactly
    component: int = 0  # the view or kind of object that the parse uses
    class_name: str = "object"  # the component's entry in `classes`


@dataclass(frozen=True)
class Result:
    """The detections in one image. An unreadable image has an `error`, no size and no detections."""

    name: str
    width: int
    height: int
    detections: list[Detection]  # best first
    instances: (
        np.ndarray
    )  # [height, width] uint8, or uint16 above 255 detections: 0 for background, k + 1 on detections[k]
    preview: np.ndarray  # [h, w, 3] uint8: the image, reduced
    structure: Structure
    error: str | None = None
    warnings: tuple[str, ...] = ()  # what was not processed: further pages, or instances beyond the limit
    best_rejected_score: float | None = None  # of the best candidate below the threshold, if there are no detections

    @property
    def mask(self) -> np.ndarray:
        """[height, width] True on every detection."""
        return self.instances > 0


@dataclass(frozen=True)
class Vocabulary:
    """One level of the bottom-up process: its row of the paper's Table 2, and the concepts that it kept."""

    level: int
    compositions: int
    clusters: int
    after_coincidence: int
    after_exclusion: int
    seconds: float
    sketches: np.ndarray  # [concept, leaf, 3] x, y and angle of each edgelet, around the concept's center
    children: np.ndarray  # [concept, 3] concepts of the level below; no columns at level 0
    instances: np.ndarray  # [concept] how many instances the training images contain


@dataclass(frozen=True)
class Root:
    """One of the hypotheses of what the object is."""

    score: float
    sketch: np.ndarray  # [leaf, 3] x, y and angle, in pixels of its own silhouette
    silhouette: np.ndarray  # [height, width] foreground probability


@dataclass(frozen=True)
class ComponentRecord:
    """How one view or kind of object was learned."""

    vocabularies: list[Vocabulary]
    roots: list[Root]  # best first
    used: list[str]  # names of the images that it was learned from


@dataclass(frozen=True)
class Record:
    """How a model was learned. `vocabularies` and `roots` are those of its first component."""

    vocabularies: list[Vocabulary]
    roots: list[Root]  # best first; the model was built from roots[settings.learn.root]
    used: list[str]  # names of the images that it was learned from
    left_out: dict[str, str]  # name to reason: unreadable, a duplicate, the object was not found, not in the sample
    seconds: dict[str, float]  # wall time of each stage
    refusal: str | None = None  # the reason why the images fail the test for a common object, if they do
    unreadable: tuple[str, ...] = ()  # the names in `left_out` whose files could not be decoded
    warnings: tuple[str, ...] = ()  # what was not decoded of the readable images, such as further pages
    consistency_score: float | None = None  # that test's statistic, of the weakest component; None from release 0.1.0
    estimated_iou: float | None = None  # label-free estimate of the masks' mean IoU, from 0 to 1; likewise
    components: tuple[ComponentRecord, ...] = ()  # by component index
