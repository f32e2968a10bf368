"""The shared variables that training changes, as named arrays and back."""

from __future__ import annotations

import collections
import copy
import json
from typing import TYPE_CHECKING, Any, Container, Iterable, Mapping, Protocol, Sequence, TypeVar, cast

import numpy as np
from isal.isal_zlib import crc32

from gpuslab.array.opening import open_view
from gpuslab.checkpoint.roles import SharedVariable, first_numbers, number_of, optimizer_variables
from gpuslab.checkpoint.state_shapes import changing_axes
from gpuslab.common.arguments import kind_of
from gpuslab.errors import ArgumentError, WrongTypeError
from gpuslab.graph.datasets.containers import dataset_of
from gpuslab.graph.datasets.writing import write_whole

if TYPE_CHECKING:
    from gpuslab.framework import fw

Item = TypeVar("Item")

READ = " (read)"  # ends the name of a variable that the functions only read
UNNAMED = "unnamed"
_MOST_READ_BYTES = 2**16  # of such a variable; a larger one is data


class CompiledFunction(Protocol):
    """What a checkpoint uses of the result of `function`."""

    maker: Any
    input_storage: Sequence[fw.Container]


class ModelState:
    """The variables that some functions update, the small ones that they read, and `extra`.

    A variable is known by its name, and by its place among those of that name in the order of their making.
    """

    def __init__(self, functions: Iterable[CompiledFunction], extra: Iterable[SharedVariable]) -> None:
        updates, inputs, outputs = [], [], []
        self._arguments: list[fw.Container] = []  # of the functions that have updates
        for function in functions:
            if not hasattr(function, "maker"):
                raise WrongTypeError(f"A {kind_of(function)} is not a compiled function. Pass those in a list.")
            updates += [(each.variable, each.update) for each in function.maker.inputs if each.update is not None]
            inputs += [each.variable for each in function.maker.inputs if hasattr(each.variable, "container")]
            outputs += [each.variable for each in function.maker.outputs]
            if any(each.update is not None for each in function.maker.inputs):
                self._arguments += [each for each in function.input_storage if each.required]
        variables = [*(variable for variable, _ in updates), *extra]
        for variable in variables:
            if not hasattr(variable, "container") or as_array(variable).dtype.kind not in "biufc":
                raise WrongTypeError(f"{variable} can't be saved: it is no shared array or random stream.")
        of_feeds = {each for each in inputs if hasattr(each.tag, "gpuslab_stand_in")}  # which follow from its position
        others = {*variables, *of_feeds}
        self._read = [each for each in dict.fromkeys(inputs) if each not in others]  # the order tells copies apart
        self.variables = {**_by_name(variables), **_by_name(_small_ones(self._read), READ)}
        self._updates = updates
        arrays_read = {name: each for name, each in self.variables.items() if name.endswith(READ) and each.ndim}
        self._first_values = {name: np.array(as_array(each)) for name, each in arrays_read.items()}
        # A state's shape may change with each batch, but the same program makes it in the same shape.
        self.first_shapes = {name: list(as_array(each).shape) for name, each in self.variables.items()}
        self.roles = self._roles(optimizer_variables(updates, outputs))

    def _roles(self, of_optimizer: Container[object]) -> dict[str, list[Any]]:
        """What `gpuslab.restore` needs to tell variables of one name apart.

        `model` has the names of those that aren't the optimizer's, in the order of their making, with one name for
        all clones of a variable. `frozen` has the name and shape of each that is only read.
        """
        names: dict[fw.Container, str] = {}  # clones share a container
        for name, variable in self.variables.items():
            if variable not in of_optimizer:
                names.setdefault(variable.container, name)
        first_made = first_numbers(self.variables.values())
        written = {each.container for name, each in self.variables.items() if not name.endswith(READ)}
        frozen = {each.container: each for each in self._read if each.container not in written}
        return {
            "model": sorted(names.values(), key=lambda name: first_made[self.variables[name]]),
            "frozen": sorted((name_of(each), shape_of(each)) for each in frozen.values()),
        }

    def has_unfinished_call(self) -> bool:
        """Whether a function is running, or was left by an exception: it lets go of its arguments when it returns."""
        return any(each.storage[0] is not None for each in self._arguments)

    def forget_cut_off_calls(self) -> None:
        for each in self._arguments:
            each.storage[0] = None

    def copy_settings(self) -> dict[str, np.ndarray]:
        """The values of the small variables that no function updates, such as a learning rate."""
        updated = {variable for variable, _ in self._updates}
        settings = {name: each for name, each in self._to_save().items() if each not in updated and _is_small(each)}
        return {name: np.array(as_array(each)) for name, each in settings.items()}

    def checksum(self, settings: Container[str]) -> int:
        """The CRC-32 of all variables but these, and those that are only read."""
        checksum = 0
        for name, variable in self.variables.items():
            if name not in settings and not name.endswith(READ):
                checksum = crc32(np.ravel(as_array(variable)).view(np.uint8).data, checksum)
        return checksum

    def arrays(self, instead: Mapping[str, np.ndarray]) -> Iterable[tuple[str, np.ndarray]]:
        """The names and arrays to save. They come one at a time, since each may be a download."""
        for name, variable in self._to_save().items():
            array = instead[name] if name in instead else as_array(variable)
            # An array that the run leaves alone is the program's data, which its user may correct.
            if name not in self._first_values or array.tobytes() != self._first_values[name].tobytes():
                yield name, array

    def _to_save(self) -> dict[str, SharedVariable]:
        """The variables, less those that started small and have been given data since."""
        small = set(_small_ones(self._read))
        return {name: each for name, each in self.variables.items() if not name.endswith(READ) or each in small}

    def _has_become_data(self, name: str) -> bool:
        return name.endswith(READ) and not _is_small(self.variables[name])

    def require_match(self, saved: Mapping[str, np.ndarray], first_shapes: Mapping[str, list[int]], where: str) -> None:
        """Refuse another model's arrays.

        A program may gain or lose a variable that is only read, unless that renumbers others of its name.
        """
        on_both_sides = set(map(_without_number, first_shapes)) & set(map(_without_number, self.variables))
        changes = []
        for name in dict.fromkeys([*saved, *self.variables]):
            if name.endswith(READ) and _without_number(name) not in on_both_sides:
                continue
            if name not in self.variables:
                changes.append(f"{name} was {_kind(saved[name])} and is absent")
            elif not self._has_become_data(name):
                now = as_array(self.variables[name])
                if name not in saved and name not in first_shapes:
                    changes.append(f"{name} was absent and is {_kind(now)}")
                elif name in saved and not self._fits(name, saved[name], now, first_shapes.get(name)):
                    changes.append(f"{name} was {_kind(saved[name])} and is {_kind(now)}")
        if changes:
            raise ArgumentError(f"{where} is of another model: {'; '.join(changes[:8])}. Use a new directory.")

    def _fits(self, name: str, then: np.ndarray, now: np.ndarray, first_shape: list[int] | None) -> bool:
        if (then.dtype, then.ndim) != (now.dtype, now.ndim):
            return False
        if then.shape == now.shape or first_shape == self.first_shapes[name]:
            return True
        differing = {axis for axis in range(now.ndim) if now.shape[axis] not in (0, then.shape[axis])}
        return not differing or differing <= changing_axes(self.variables[name], self._updates)

    def load(self, saved: Mapping[str, np.ndarray]) -> None:
        for name, variable in self._to_save().items():
            # Setting an equal value would only part the variable from an array that it has borrowed.
            if name not in saved or (name.endswith(READ) and np.array_equal(saved[name], as_array(variable))):
                continue
            assign(variable, saved[name])


def assign(variable: SharedVariable, array: np.ndarray) -> None:
    """Give the variable a value that `as_array` gave."""
    if isinstance(variable.container.storage[0], np.random.RandomState):
        generator = np.random.RandomState()
        generator.set_state(("MT19937", array[:-3].astype(np.uint32), int(array[-3]), int(array[-2]), array[-1]))
        variable.set_value(generator, borrow=True)
    elif isinstance(stream := variable.container.storage[0], np.random.Generator):
        stream = copy.deepcopy(stream)
        stream.bit_generator.state = json.loads(array.tobytes())
        variable.set_value(stream, borrow=True)
    elif dataset := dataset_of(variable):
        write_whole(dataset, open_view(array))  # in place, since there may be no room for a second table
    else:
        variable.set_value(np.asarray(array), borrow=True)


def listed(given: Item | Iterable[Item]) -> list[Item]:
    """One thing or several, as a list. A graph's variable is one thing, although it has `__iter__`."""
    is_several = isinstance(given, Iterable) and not hasattr(given, "auto_name")
    return list(cast("Iterable[Item]", given)) if is_several else [cast("Item", given)]


def _small_ones(variables: Sequence[SharedVariable]) -> list[SharedVariable]:
    """The small variables, less labels beside large data: restored without it, they would belong to other rows."""
    large = [shape_of(each) for each in variables if not _is_small(each)]
    lengths = {shape[0] for shape in large if shape}
    return [each for each in variables if _is_small(each) and not lengths.intersection(shape_of(each)[:1])]


def _is_small(variable: SharedVariable) -> bool:
    """Whether it holds a small array. A dataset doesn't, since its container holds no values."""
    held = variable.container.storage[0]
    if not hasattr(held, "flags") or np.dtype(held.dtype).kind not in "biufc":  # no array of the host or the device
        return False
    return not dataset_of(variable) and 0 < held.size * np.dtype(held.dtype).itemsize <= _MOST_READ_BYTES


def shape_of(variable: SharedVariable) -> tuple[int, ...]:
    dataset = dataset_of(variable)
    return tuple(dataset.view.shape if dataset else getattr(variable.container.storage[0], "shape", ()))


def name_of(variable: SharedVariable) -> str:
    return str(variable.name or UNNAMED)


def _by_name(variables: Iterable[SharedVariable], ending: str = "") -> dict[str, SharedVariable]:
    """The variables by their names in a checkpoint, such as "W #2" for the second "W" that was made."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for variable in sorted(dict.fromkeys(variables), key=number_of):
        name = name_of(variable)
        seen[name] += 1
        named[f"{name} #{seen[name]}{ending}"] = variable
    return named


def _without_number(name: str) -> str:
    return name.rpartition("#")[0] + (READ if name.endswith(READ) else "")


def _kind(array: np.ndarray) -> str:
    return f"{array.dtype} {array.shape}"


def as_array(variable: SharedVariable) -> np.ndarray:
    """The variable's value. A `RandomState` becomes its keys and its three numbers, and a `Generator` its JSON."""
    if (dataset := dataset_of(variable)) and dataset.table:
        return dataset.table.array
    value = variable.get_value(borrow=True)
    if isinstance(value, np.random.RandomState):
        _, keys, *rest = value.get_state()
        return np.array([*keys, *rest], np.float64)  # which holds each of them exactly
    if isinstance(value, np.random.Generator):  # PyTensor's; padded, since a change of shape means another model
        return np.frombuffer(
            json.dumps(value.bit_generator.state, default=np.ndarray.tolist).ljust(8192).encode(), "u1"
        )
    return np.asarray(value)
