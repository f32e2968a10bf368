"""What the arrays beside an array say of it: the names of its codes, its mask, and the labels along its axes."""

from __future__ import annotations

import posixpath
from typing import NamedTuple, Sequence

import numpy as np

from gpuslab.errors import UnreadableError
from gpuslab.sources.names import plain_text
from gpuslab.sources.protocol import Details, Neighbour


class Labels(NamedTuple):
    """An attribute, or the labels along an axis, which must be the same in all shards."""

    what: str
    values: str | Sequence[object] | np.ndarray | None  # None where they can't be read
    axis: int | None = None  # the stored one that they run along


def is_categorical(details: Details) -> bool:
    """Whether it is the codes of a column of AnnData's, in which -1 is a missing one."""
    is_of_old_layout = "categories" in details.attributes and details.neighbour(_old_categories(details)) is not None
    return is_of_old_layout or (posixpath.basename(details.key) == "codes" and _encoding(details) == "categorical")


def class_names(details: Details, name: str) -> list[str] | None:
    """The names that an array's codes stand for, from 0 on. None if it has none."""
    if is_categorical(details) and "classes" not in details.attributes:
        key = _old_categories(details) if "categories" in details.attributes else _beside(details, "categories")
        return list(map(plain_text, _values(details, key, name)))
    classes = np.asarray(details.attributes.get("classes", ()))
    are_names = classes.ndim == 1 and len(classes) and classes.dtype.kind in "OSU"
    return list(map(plain_text, classes)) if are_names else None


def mask_of(details: Details, shape: tuple[int, ...], name: str) -> np.ndarray | None:
    """The missing rows of a nullable column of AnnData's, if it has any."""
    if posixpath.basename(details.key) != "values" or not _encoding(details).startswith("nullable-"):
        return None
    mask = _values(details, _beside(details, "mask"), name).astype(bool)
    if mask.shape != shape:
        raise UnreadableError(f"{name} has the shape {shape}, and its mask {mask.shape}. Save it again.")
    return mask if mask.any() else None


def axis_names(details: Details, sample_axis: int) -> list[Labels]:
    """The names of the dimensions within a row, if a person chose them all."""
    names = [key and posixpath.basename(key) for key in details.dimensions()]
    kept = [name for axis, name in enumerate(names) if axis != sample_axis]
    are_meant = kept and all(name and not name.startswith("phony_dim") for name in kept)
    return [Labels("the order of the dimensions within a row", kept)] if are_meant else []


def axis_labels(details: Details, sample_axis: int, name: str) -> list[Labels]:
    """AnnData's genes, or the coordinates that don't run along the samples."""
    folder, own = posixpath.split(details.key)
    table = {"": "var", "raw": "raw/var"}.get(folder) if own == "X" else {"layers": "var"}.get(folder)
    if table and (frame := details.neighbour(table := "obs" if sample_axis % 2 else table)):
        index = plain_text(frame.attributes.get("_index", "_index"))
        if details.neighbour(f"{table}/{index}"):
            names = list(map(plain_text, _values(details, f"{table}/{index}", name)))
            return [Labels(f"the names in {table}", names, 1 - sample_axis % 2)]
    if not (dimensions := list(details.dimensions())):
        return []
    # The samples may run along an axis of a field or of an element, which is no dimension of the file's.
    of_samples = dimensions.pop(sample_axis) if sample_axis < len(dimensions) else None
    further = [_beside(details, each) for each in plain_text(details.attributes.get("coordinates", "")).split()]
    found: list[Labels] = []
    for key in filter(None, [*dimensions, *further]):
        neighbour = details.neighbour(key)
        if neighbour and neighbour.dimensions() and of_samples not in neighbour.dimensions():
            what, along = f"the coordinate {posixpath.basename(key)}", list(neighbour.dimensions())
            axis = list(details.dimensions()).index(along[0]) if len(along) == 1 and along[0] in dimensions else None
            found.append(Labels(what, _unpacked(neighbour), axis))
            found.append(Labels(f"the units of {what}", plain_text(neighbour.attributes.get("units", "")).strip()))
    return found


def _unpacked(coordinate: Neighbour) -> np.ndarray | None:
    values, attributes = coordinate.values(), coordinate.attributes
    if values is None or values.dtype.kind not in "iuf" or not {"scale_factor", "add_offset"} & set(attributes):
        return values
    scale, offset = (np.ravel(attributes.get(*each))[0] for each in (("scale_factor", 1), ("add_offset", 0)))
    return values * float(scale) + float(offset)


def _beside(details: Details, name: str) -> str:
    return posixpath.join(posixpath.dirname(details.key), name)


def _old_categories(details: Details) -> str:
    return _beside(details, f"__categories/{posixpath.basename(details.key)}")


def _encoding(details: Details) -> str:
    group = details.neighbour(posixpath.dirname(details.key))
    return plain_text(group.attributes.get("encoding-type", "")) if group else ""


def _values(details: Details, key: str, name: str) -> np.ndarray:
    neighbour: Neighbour | None = details.neighbour(key)
    if neighbour and plain_text(neighbour.attributes.get("encoding-type", "")) == "nullable-string-array":
        neighbour = details.neighbour(f"{key}/values")
    if neighbour is None or (values := neighbour.values()) is None:
        raise UnreadableError(f"What {name} means depends on {key} in its file, which is missing or can't be read.")
    return values
