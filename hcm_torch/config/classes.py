"""The class names that users give to a model's components."""

from collections.abc import Iterable

from hcm_torch.errors import HcmError

DEFAULT_CLASS_NAME = "object"  # of a model with one component

ClassNames = tuple[str | None, ...]  # by component; None drops a component


def resolve_classes(classes: str | Iterable[str | None] | None, component_count: int) -> ClassNames:
    """Return each component's name, by default "object" or "component_K". Raises HcmError for invalid `classes`."""
    if classes is None:
        numbered_names = tuple(f"component_{index}" for index in range(component_count))
        return (DEFAULT_CLASS_NAME,) if component_count == 1 else numbered_names
    names = tuple(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else (classes,)
    prefix = f"classes=[{','.join('null' if name is None else str(name) for name in names)}] is invalid: expected"
    if len(names) != component_count:
        raise HcmError(
            f"{prefix} one entry for each component of the model, which has {component_count}; "
            "the training report shows them"
        )
    if not all(name is None or (isinstance(name, str) and name.strip() and name.isprintable()) for name in names):
        raise HcmError(f"{prefix} printable, non-empty names, or null to drop a component")
    if all(name is None for name in names):
        raise HcmError(f"{prefix} at least one name")
    return tuple(name if name is None else str(name) for name in names)
