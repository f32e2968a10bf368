"""`gpuslab convert`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import posixpath
import re
import shlex
from pathlib import Path
from typing import Any, Callable, Container, Iterable, Iterator, Mapping, NamedTuple, Sequence, Union, cast

import numpy as np
from tqdm import tqdm

from gpuslab.array.contents import arrays_in
from gpuslab.array.opening import open_array, open_view
from gpuslab.array.text import TextArray
from gpuslab.columns.casts import checked_cast
from gpuslab.columns.sparse.entries import Entries
from gpuslab.common.sizes import GiB, format_size
from gpuslab.errors import ArgumentError, ArrayKeyError, GpuslabError, UnreadableError, WrongTypeError
from gpuslab.io.scan import scan
from gpuslab.sources.formats.sparse import is_sparse, marked_format
from gpuslab.sources.names import in_natural_order, resolve, without_secrets
from gpuslab.sources.opening.detect import files_and_keys
from gpuslab.sources.opening.members import Scalar, is_text, read_scalar
from gpuslab.sources.options import Options
from gpuslab.sources.protocol import details_of
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.annotations import class_names, is_categorical
from gpuslab.sources.wrappers.cf_encoding import default_fill, follows_default_fill, meaning_of
from gpuslab.sources.wrappers.missing import MissingCheck
from gpuslab.tools.writing.by_rows import dense_pieces, sparse_pieces
from gpuslab.tools.writing.images import convert_images, is_image_folder
from gpuslab.tools.writing.numpy_sinks import NpzFile
from gpuslab.tools.writing.output import Conversion, Output, Written, lies_in
from gpuslab.tools.writing.shuffling import shuffled_pieces, shuffled_texts
from gpuslab.tools.writing.sink import text_dtype

# These describe how the source is stored, and would make other programs misread the copy.
_LAYOUT_ATTRIBUTES = re.compile(r"MATLAB_.*|_Netcdf4.*|_NCProperties|_nc3_strict|(DIMENSION|REFERENCE)_LIST")
_BESIDE_A_CLASS = {"CLASS", "NAME", "VERSION", "EXTDIM", "FLAVOR", "PYTABLES_FORMAT_VERSION"}  # as PyTables has one
_MOST_NAMED = 5  # arrays, in one message

_MOST_GROWTH = 200  # of a sparse matrix among other arrays; a graph of neighbours grows far more, and counts don't

_Found = Mapping[Union[str, None], Union[View, TextArray, GpuslabError]]  # a source's arrays by key, or why one failed


class _Selection(NamedTuple):
    """What is copied, by its keys in the output."""

    views: dict[str, View]
    texts: dict[str, TextArray]
    scalars: dict[str, tuple[str, Scalar]]  # each with the name of its source
    lost: list[str]  # a line for each thing that is left out


def convert(
    sources: Sequence[str],
    destination: str,
    *,
    dtype: str | None,
    chunk_rows: int | None,
    compression: str | None,
    shuffle: int | None,
    force: bool,
    resize: tuple[int, int] | None = None,
    skip_unreadable: bool = False,
    classes_from: str | None = None,
    **options: Any,
) -> Conversion:
    """Copy the sources' arrays, or a folder's images. `options` are those of `gpuslab.open`."""
    output = Output(destination, chunk_rows, compression, force)
    folder = os.path.expanduser(sources[0])
    if resize or skip_unreadable or classes_from or is_image_folder(folder):
        if len(sources) > 1 or os.path.isfile(folder):
            raise ArgumentError("Images are converted from one folder. Give it, and then the destination.")
        Options(**{**options, "unpack": bool(options.get("unpack"))}).refuse(
            " ".join(options), f"{folder} is a folder of images"
        )
        return convert_images(
            folder,
            output,
            size=resize,
            skips_unreadable=skip_unreadable,
            classes_from=classes_from,
            dtype=dtype,
            seed=shuffle,
        )
    views, texts, scalars, lost = _selection(sources, output, {**options, "any_sparse_format": True})
    if dtype is not None and views:  # the data, and not its labels
        stored = max(views.values(), key=lambda view: view.nbytes).dtype
        views = {key: _cast(view, dtype) if view.dtype == stored else view for key, view in views.items()}
    elif not output.is_bare:
        views = {key: _with_gaps_as_declared(view, key, views) for key, view in views.items()}
    if shuffle is not None and len(lengths := {view.shape[0]: key for key, view in views.items()}) > 1:
        listed = " and ".join(f"{key} has {n_rows:,}" for n_rows, key in lengths.items())
        raise ArgumentError(f"Arrays that are shuffled together need the same number of rows, but {listed}.")
    output.require_apart_from([*texts.values(), *views.values()])
    for view in views.values():
        if len(views) > 1 and is_sparse(view.source):
            _require_modest_growth(view)

    total = sum(view.nbytes * (1 if shuffle is None or is_sparse(view.source) else 2) for view in views.values())
    with output.writing(), tqdm(total=total, unit="B", unit_scale=True, disable=None) as bar:
        for key, view in views.items():
            if output.format == "npz" and is_sparse(view.source):
                _write_sparse(view, output, shuffle, bar.update)
            else:
                appender = output.add(key, view.shape[1:], view.dtype, view.shape[0], _fill_value(view, output, lost))
                for piece in _pieces(view, shuffle, output.scratch, bar.update):
                    appender.append(piece)
                    bar.update(piece.nbytes)
                appender.flush()
            _carry_attributes(view, key, output, shuffle is not None, lost)
        lengths_of_rows = {view.shape[0] for view in views.values()} or {max(map(len, texts.values()))}
        for key, text in list(texts.items()):
            is_of_rows = len(text) in lengths_of_rows and "categories" not in key.replace("__", "").split("/")[-2:]
            try:
                _write_text(text, key, output, shuffle if is_of_rows else None, lost)
            except WrongTypeError as error:
                if not views:
                    raise
                lost.append(f"{key}: {error}")
                del texts[key]
        for key, (name, scalar) in scalars.items():
            output.container.add_scalar(key, scalar.value)
            _copy_attributes(scalar.attributes, output, key, name, (), lost)
    written = [Written(key, view.source.name, view.shape, view.dtype.name) for key, view in views.items()]
    written += [Written(key, text.name, text.shape, "text") for key, text in texts.items()]
    written += [Written(key, name, (), scalar.value.dtype.name) for key, (name, scalar) in scalars.items()]
    return Conversion(str(output.path), written, list(dict.fromkeys(lost)))


def _cast(view: View, dtype: str) -> View:
    meaning = meaning_of(details_of(view.source), view.source.dtype)
    if meaning.names and view.astype(dtype).dtype != view.dtype and not isinstance(view.source, MissingCheck):
        raise ArgumentError(
            f"{view.source.name} carries {' and '.join(meaning.names)}, which wouldn't fit values of another dtype. "
            "Leave out either unpack=False or dtype=."
        )
    return view.astype(dtype)


def _with_gaps_as_declared(view: View, key: str, copied: Container[str]) -> View:
    """The view to copy. Integers that may be missing go as they are stored, if the copy says the same of them."""
    source = view.source
    if not isinstance(source, MissingCheck) or source.meaning.retyped:
        return view
    details = details_of(source.inner)
    depends_on_its_group = source.mask is not None or is_categorical(details)
    has_its_mask = source.mask is None or (f"{posixpath.dirname(key)}/mask" in copied and view.dtype.kind != "f")
    is_the_same = has_its_mask and (key == details.key or not depends_on_its_group)
    return dataclasses.replace(view, source=source.inner) if is_the_same else view


def _require_modest_growth(view: View) -> None:
    if view.nbytes > max(GiB, _MOST_GROWTH * cast(Any, view.source).nnz * view.dtype.itemsize):
        raise ArgumentError(
            f"{view.source.name} is sparse, and would take {format_size(view.nbytes)} as dense rows. Name the arrays "
            "that you need, as in SRC:/X SRC:/obsm/X_pca. To have this one dense all the same, convert it alone."
        )


def _pieces(view: View, seed: int | None, scratch: Path, advance: Callable[[int], object]) -> Iterable[np.ndarray]:
    if not view.nbytes:
        return [np.empty(view.shape, view.dtype)]
    if is_sparse(view.source) and not (seed is None and cast(Any, view.source).has_rows):
        return dense_pieces(view, seed, scratch)
    return (piece for _, piece in scan(view)) if seed is None else shuffled_pieces(view, seed, scratch, advance)


def _write_text(text: TextArray, key: str, output: Output, seed: int | None, lost: list[str]) -> None:
    appender = output.add(key, (), text_dtype(text.pieces(), output.format, text.name), len(text))
    for piece in text.pieces() if seed is None or not len(text) else shuffled_texts(text, seed, output.scratch):
        appender.append(piece)
    appender.flush()
    _copy_attributes(text.attrs, output, key, text.name, (), lost)


def _write_sparse(view: View, output: Output, seed: int | None, advance: Callable[[int], object]) -> None:
    def pieces() -> Iterator[Entries]:
        for piece in sparse_pieces(view, seed, output.scratch):
            yield piece
            advance(len(piece.counts) * view.row_bytes)

    cast(NpzFile, output.container).add_matrix(view, pieces(), cast(Any, view.source).nnz)


def _selection(sources: Sequence[str], output: Output, options: dict[str, Any]) -> _Selection:
    holds_one = output.is_bare or bool(output.key)
    is_numbered = len({(re.sub(r"\d+", "0", name), resolve(name)[1]) for name in sources}) == 1
    is_shards = len(sources) > 1 and (holds_one or is_numbered)
    if is_shards and list(sources) == sorted(sources):  # as a shell expands a pattern
        sources = in_natural_order(sources)
    views: dict[str, View] = {}
    scalars: dict[str, tuple[str, Scalar]] = {}
    texts: list[tuple[str, TextArray]] = []
    lost: list[str] = []
    for source in [sources] if is_shards else sources:
        found = _only_array(source, options, lost) if holds_one else arrays_in(source, options)
        paths, _ = files_and_keys(sources if is_shards else [str(source)], options.get("key"))
        numbers = _scalars_among(found, paths, options)
        _require_all_numbers(paths, {key: each for key, each in found.items() if key not in numbers}, options)
        if not (holds_one or options.get("key") or resolve(sources[0] if is_shards else source)[1]):  # a whole file
            lost += _groups_without_arrays(found)
        for key, view in found.items():
            if isinstance(view, Exception) and key not in numbers:
                lost.append(f"{key}: {view}")
                continue
            if len(paths) > 1 and key and posixpath.basename(key) == "categories" and _codes_beside(key) in found:
                lost.append(f"{key}: their union is the attribute 'classes' of the codes")
                continue
            stem = "data" if is_shards else Path(without_secrets(str(source))).stem.replace("*", "") or "data"
            is_alone = len(found) == 1 and (is_shards or len(sources) == 1)
            key = output.key or ("" if is_alone and not key and output.format != "hdf5" else key or stem)
            if isinstance(view, TextArray):
                texts.append((key.strip("/"), view))
                continue
            if _collides(key, [*views, *scalars]):
                raise ArgumentError(f"Two arrays would be named {key!r}. To join them, write to {output.path}:/{key}.")
            if isinstance(view, View):
                views[key.strip("/")] = view
            else:
                scalars[key.strip("/")] = f"{without_secrets(paths[0])}:/{key}", numbers[key]
    kept: dict[str, TextArray] = {}
    for key, text in texts:
        if _collides(key, [*views, *scalars, *kept]):
            lost.append(f"{key}: another array has that name, so the text of {text.name} is left out")
        else:
            kept[key] = text
    if not (views or kept):
        raise ArgumentError(f"Nothing can be converted. {' '.join(lost)}")
    return _Selection(views, kept, scalars, lost)


def _codes_beside(categories: str) -> str:
    """The key of the codes in a categorical column of AnnData's."""
    return posixpath.join(posixpath.dirname(categories), "codes")


def _only_array(source: object, options: dict[str, Any], lost: list[str]) -> _Found:
    try:
        return {None: open_array(source, passes_over_text=False, **options)}
    except ArrayKeyError as error:
        only = open_view(source, **options)  # which raises, unless the others are text
        others = [key for key in error.choices if only.location and key != only.location.options.key]
    lost += [f"{key}: it is text, and the destination holds one array" for key in others]
    return {None: only}


def _collides(key: str, others: Iterable[str]) -> bool:
    return any(lies_in(key, other) or lies_in(other, key) for other in others)


def _scalars_among(found: _Found, paths: Sequence[str], options: dict[str, Any]) -> dict[str | None, Scalar]:
    unopened = (key for key, view in found.items() if isinstance(view, Exception))
    read = {key: read_scalar(paths, Options(key, storage_options=options.get("storage_options"))) for key in unopened}
    return {key: scalar for key, scalar in read.items() if scalar}


def _require_all_numbers(paths: Sequence[str], found: _Found, options: dict[str, Any]) -> None:
    """Raise if an array of numbers can't be read. Only text may stay behind, since the source may be deleted next."""
    views = {key: view for key, view in found.items() if isinstance(view, View)}
    failed = [
        f"{key}: {error}"
        for key, error in found.items()
        if isinstance(error, Exception)
        and not is_text(paths, Options(key, storage_options=options.get("storage_options")))
    ]
    if failed:
        more = f" So it is with {len(failed) - _MOST_NAMED:,} more." if len(failed) > _MOST_NAMED else ""
        advice = ""
        if views:
            place = without_secrets(paths[0]) if len(paths) == 1 else "PATTERN"
            others = [shlex.quote(f"{place}:/{key}") for key in views]
            advice = f" To convert the others alone, name each as a source: {' '.join(others[:_MOST_NAMED])}"
            advice += " and so on." if len(others) > _MOST_NAMED else ""
        raise UnreadableError(
            f"Nothing was converted, since data would be left behind. {' '.join(failed[:_MOST_NAMED])}{more}{advice}"
        )


def _groups_without_arrays(found: _Found) -> list[str]:
    """A line for each attribute that is lost because its group holds no array that is copied."""
    details = [details_of(view.source) for view in found.values() if isinstance(view, View)]
    carried = {group for each in details for group in each.groups()}
    groups = details[0].all_groups() if details else {}
    return [
        f"the attribute {name!r} of the group /{group}"
        for group in groups
        if group not in carried and not marked_format(groups[group])
        for name in groups[group]
    ]


def _fill_value(view: View, output: Output, lost: list[str]) -> object:
    """The source's fill value in the view's dtype, or None if it has none that the output can hold."""
    value = details_of(view.source).fill_value
    if value is None or np.asarray(value).dtype.names:
        return None
    try:
        if output.format != "npy":
            return checked_cast(np.atleast_1d(value), view.dtype, "", range(1))[0]
    except ArgumentError:
        pass
    if value != 0:
        lost.append(f"the fill value {value} of {view.source.name}")
    return None


def _carry_attributes(view: View, key: str, output: Output, is_shuffled: bool, lost: list[str]) -> None:
    assert view.location is not None
    details, options = details_of(view.source), view.location.options
    rows_moved = is_shuffled or options.axis or options.split or len(view.location.paths) > 1
    outdated = {"split"} if rows_moved else set()
    outdated |= {"_ARRAY_DIMENSIONS", "DIMENSION_LABELS"} if options.axis else set()
    for group, attributes in details.groups().items():
        is_there = key and f"/{key}".startswith(f"/{group}".rstrip("/") + "/")
        _copy_attributes(attributes, output, group, f"the group /{group}", outdated if is_there else attributes, lost)
    _copy_attributes(details.attributes, output, key, view.source.name, outdated, lost)
    if is_categorical(details):  # so that its names go wherever its codes do
        _copy_attributes({"classes": class_names(details, view.source.name)}, output, key, view.source.name, (), lost)
    # No reader takes the largest unsigned number for a gap outside netCDF, unless it is told.
    is_unsigned = view.dtype == view.source.dtype and view.dtype.kind == "u"
    if is_unsigned and follows_default_fill(details, view.dtype) and details.has_known_gaps():
        _copy_attributes({"_FillValue": default_fill(view.dtype)}, output, key, view.source.name, (), lost)


def _copy_attributes(
    attributes: Mapping[str, Any], output: Output, key: str, owner: str, left_out: Container[str], lost: list[str]
) -> None:
    for name in attributes:
        is_layout = _LAYOUT_ATTRIBUTES.fullmatch(name) or (name in _BESIDE_A_CLASS and "CLASS" in attributes)
        if not is_layout and name not in left_out:
            with contextlib.suppress(OSError, TypeError, ValueError):  # it can't be read, or the format can't hold it
                output.container.set_attribute(key, name, attributes[name])
                continue
        lost.append(f"the attribute {name!r} of {owner}")
