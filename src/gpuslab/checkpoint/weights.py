"""`gpuslab.restore`: some variables' values from a checkpoint."""

from __future__ import annotations

import collections
import os
import warnings
from pathlib import Path
from typing import Iterable, NamedTuple

import numpy as np

from gpuslab.checkpoint import files
from gpuslab.checkpoint.model_state import READ, UNNAMED, as_array, assign, listed, name_of, shape_of
from gpuslab.checkpoint.roles import SharedVariable, number_of
from gpuslab.common.arguments import kind_of
from gpuslab.errors import ArgumentError, GpuslabWarning, MissingFileError, WrongTypeError
from gpuslab.graph.datasets.containers import dataset_of
from gpuslab.graph.datasets.writing import ready_table


class _Kind(NamedTuple):
    """A name, dtype and shape. Only their order tells variables of one kind apart."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {self.shape}"


def restore(
    directory: str | os.PathLike[str],
    variables: SharedVariable | Iterable[SharedVariable],
    *,
    frozen: SharedVariable | Iterable[SharedVariable] = (),
) -> None:
    """Give shared variables their values in the newest whole checkpoint, without the optimizer or the feed.

    It writes nothing to the directory, so the job may still be running. Unless all variables match, none is changed.

    Args:
        directory: That of a `Checkpoint`.
        variables: They are matched by name, dtype and shape. Those that agree in all three are matched in the order of
            their making, so pass all of them or none.
        frozen: Those that the run only read. They keep their values, even if they are among `variables`. They are
            required where a trained variable has the same name and shape, since nothing else tells the two apart.

    >>> trained = theano.shared(np.ones(3), "W")
    >>> gpuslab.Checkpoint("run", [theano.function([], updates={trained: trained * 2})]).save()
    >>> W = theano.shared(np.zeros(3), "W")
    >>> gpuslab.restore("run", [W])
    >>> W.get_value()
    array([1., 1., 1.])
    """
    left_out = set(map(_require_shared, listed(frozen)))
    given = [each for each in dict.fromkeys(map(_require_shared, listed(variables))) if each not in left_out]
    if not given:
        raise ArgumentError("restore got no variables to restore. Pass the model's shared variables in a list.")
    if (newest := files.newest_whole(Path(directory).expanduser().absolute())) is None:
        raise MissingFileError(f"There is no checkpoint in {directory}. Give the directory of a gpuslab.Checkpoint.")
    values = {variable: newest.arrays[name] for variable, name in _Matcher(newest, given, left_out).match().items()}
    newest.warn_of_damage()
    for variable in given:  # all that may fail comes before the first change
        if dataset := dataset_of(variable):
            ready_table(dataset)
        else:
            values[variable] = np.asarray(values[variable])
    for variable, array in values.items():
        assign(variable, array)


def _require_shared(variable: SharedVariable) -> SharedVariable:
    if not hasattr(variable, "container"):
        raise WrongTypeError(f"restore takes shared variables, such as a model's weights, not a {kind_of(variable)}.")
    return variable


def _kind_of(variable: SharedVariable) -> _Kind:
    array = dataset.view if (dataset := dataset_of(variable)) else as_array(variable)
    return _Kind(name_of(variable), array.dtype.name, tuple(array.shape))


class _Matcher:
    """Finds each given variable's name in a checkpoint."""

    def __init__(self, checkpoint: files.Newest, given: list[SharedVariable], frozen: set[SharedVariable]) -> None:
        self._path, self._roles = checkpoint.path, checkpoint.manifest.get("roles")
        self._wanted = {variable: _kind_of(variable) for variable in sorted(given, key=number_of)}
        self._frozen = [[name_of(each), list(shape_of(each))] for each in frozen]  # in the form of the roles
        self._first_shapes = checkpoint.manifest["first_shapes"]
        self._saved: dict[str, _Kind] = {}
        for name, array in checkpoint.arrays.items():
            kind = _Kind(name.rpartition(" #")[0], array.dtype.name, tuple(array.shape))
            as_made = kind._replace(shape=tuple(self._first_shapes.get(name, kind.shape)))  # a state's may change
            is_wanted_as_saved = kind in self._wanted.values() and as_made not in self._wanted.values()
            self._saved[name] = kind if is_wanted_as_saved else as_made

    def match(self) -> dict[SharedVariable, str]:
        by_kind = collections.defaultdict(list)
        for variable, kind in self._wanted.items():
            by_kind[kind].append(variable)
        found: dict[SharedVariable, str] = {}
        for kind, variables in by_kind.items():
            names = self._candidates(kind, len(variables))
            if len(names) != len(variables):
                raise ArgumentError(self._refusal(kind, len(variables), len(names)))
            if len(set(map(number_of, variables))) < len(variables):
                warnings.warn(
                    f"Some variables {kind} are copies of one, so they have no order of making. They are matched "
                    "in the order of your list, which must be that of the training function's updates. To be sure, "
                    "give them names of their own, here and in the program that trains.",
                    GpuslabWarning,
                    stacklevel=3,
                )
            found.update(zip(variables, names))
        if self._roles is None:
            warnings.warn(
                f"{self._path} is of an earlier release, and doesn't say which variables were frozen or the "
                "optimizer's. The first ones that fit are taken, in the order of their making. To be sure, restore "
                "the run with its Checkpoint, and save() it again.",
                GpuslabWarning,
                stacklevel=3,
            )
        return found

    def _candidates(self, kind: _Kind, count: int) -> list[str]:
        """The saved variables that the given ones of this kind may be, in the order of their making."""
        updated = {name: each for name, each in self._saved.items() if each.name == kind.name and READ not in name}
        wanted = [each for each in self._wanted.values() if each.name == kind.name]
        names = [name for name, each in updated.items() if each == kind]
        if self._roles is not None:
            of_the_model = [name for name in self._roles["model"] if name in names]
            if of_the_model or kind.name == UNNAMED:  # else only the optimizer has this name, so that is meant
                names = of_the_model
            if names:
                self._require_the_frozen_ones(kind, self._roles["frozen"])
        elif _begins_and_repeats(list(updated.values()), wanted):
            names = names[:count]
        return names or self._only_read(kind)

    def _require_the_frozen_ones(self, kind: _Kind, frozen_in_the_run: list[object]) -> None:
        """Refuse to give trained values to a variable that may be a frozen one of the same name and shape."""
        role = [kind.name, list(kind.shape)]
        n_frozen, n_given = frozen_in_the_run.count(role), self._frozen.count(role)
        if n_given < n_frozen:
            raise ArgumentError(
                f"Beside its trained variables {kind}, the run of {self._path} only read {n_frozen} of that name and "
                f"shape, such as a frozen layer or a learning rate. Say which they are with frozen=, which has "
                f"{n_given} of them. They keep their values."
            )

    def _only_read(self, kind: _Kind) -> list[str]:
        """The saved variables of this kind that the run only read, such as a learning rate.

        An array that the run left alone isn't saved. It may be the one meant, so then there are none.
        """
        if any(
            name not in self._saved and (name.rpartition(" #")[0], tuple(shape)) == (kind.name, kind.shape)
            for name, shape in self._first_shapes.items()
        ):
            return []
        return [name for name, each in self._saved.items() if each == kind and name.endswith(READ)]

    def _refusal(self, kind: _Kind, count: int, n_saved: int) -> str:
        if n_saved > count:
            return (
                f"{self._path} has {n_saved} variables {kind}, and nothing tells which are the {count} that you gave. "
                f"Pass all {n_saved}, or give them names of their own, here and in the program that trains."
            )
        others = list(dict.fromkeys(str(each) for each in self._saved.values() if each != kind))
        others.sort(key=lambda each: not each.startswith(f"{kind.name} "))
        besides = f" It also has {'; '.join(others[:8])}{'; ...' if others[8:] else '.'}" if others else ""
        return (
            f"{self._path} has values for {n_saved} of the model's variables {kind}, and you gave {count}. Build the "
            f"model as it was trained, and pass what the run didn't update, such as a frozen layer, as frozen=."
            f"{besides}"
        )


def _begins_and_repeats(saved: list[_Kind], wanted: list[_Kind]) -> bool:
    """Whether `saved` looks like `wanted` and then its optimizer: as many copies of each array, and some scalars."""
    arrays, rest = (collections.Counter(each for each in some if each.shape) for some in (wanted, saved[len(wanted) :]))
    copies = {divmod(rest[kind], count) for kind, count in arrays.items() if rest[kind]}
    return saved[: len(wanted)] == wanted and len(copies) <= 1 and not any(left for _, left in copies)
