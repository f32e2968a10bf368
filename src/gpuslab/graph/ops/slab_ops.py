"""The Ops in a compiled graph, which take rows from the slab."""

from __future__ import annotations

import contextlib
import weakref
from functools import partial
from typing import Any, Iterator, Sequence

import numpy as np

from gpuslab.array.snapshot import can_change
from gpuslab.device import published
from gpuslab.device.backends.choice import backend_for, gpu_backend
from gpuslab.device.backends.cpu import CPU, Backend
from gpuslab.device.ledger import ledger
from gpuslab.framework import fw
from gpuslab.graph.datasets.dataset import Dataset
from gpuslab.graph.estimate.forecast import forecast
from gpuslab.graph.ops.uploads import awaits_uploads
from gpuslab.graph.row_steps import SliceMask, chosen_rows
from gpuslab.graph.traversal import Cell, StorageMap, Variables
from gpuslab.pickles import stable_name


@fw.runs_in_python
class OnDevice(fw.Op):
    """An Op whose output, of the tensor type `type`, is where `theano.shared` would put it."""

    def __init__(self, type: fw.TensorType) -> None:
        self.type = type
        self.on_gpu = backend_for(type.dtype).is_gpu

    def new_output(self) -> fw.Variable:
        return fw.core.gpuarray.GpuArrayType(self.type.dtype, self.type.broadcastable)() if self.on_gpu else self.type()

    def tensor(self, *inputs: fw.Variable) -> fw.Variable:
        """The output as a tensor. Theano's own rewrites then cut the transfer to the host."""
        return fw.T.as_tensor_variable(self(*inputs))

    @property
    def backend(self) -> Backend:
        return gpu_backend() if self.on_gpu else CPU

    def do_constant_folding(self, *place: object) -> bool:
        return False


class _FromSlab(OnDevice):
    def __init__(self, dataset: Dataset, type: fw.TensorType) -> None:
        super().__init__(type)
        self.on_gpu &= not dataset.shared_options.on_host
        self.handle = dataset.handle

    def make_node(self, *inputs: fw.Variable) -> fw.Apply:
        return fw.Apply(self, list(map(fw.T.as_tensor_variable, inputs)), [self.new_output()])

    def prepare_node(self, node: fw.Apply, storage_map: StorageMap, compute_map: StorageMap, impl: str | None) -> None:
        if storage_map and hasattr(node, "fgraph"):
            forecast().watch(node.fgraph, storage_map)
        with contextlib.suppress(IndexError):  # a slice of columns that aren't there yet
            self.handle.dataset.slab(self.backend)


class _Lends(_FromSlab):
    """An Op whose output may be the slab's own memory, or the user's.

    It is declared a view of a constant, the last input. So Theano never writes to it, and copies it before it returns
    it. The token wouldn't do: a scan on the GPU moves that there and back, and the copy may be written to.
    """

    def tensor(self, *inputs: fw.Variable) -> fw.Variable:
        self.view_map = {0: [len(inputs)]}
        return super().tensor(*inputs, fw.T.constant(np.int8(0)))


@stable_name
class Fetch(_FromSlab):
    """A copy of the chosen rows. Inputs: the dataset's token, then the steps' inputs."""

    __props__ = ("handle", "type", "on_gpu", "forms")

    def __init__(self, dataset: Dataset, type: fw.TensorType, forms: tuple[SliceMask, ...]) -> None:
        super().__init__(dataset, type)
        self.forms = forms

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        forecast().tell_ledger()
        dataset, backend = self.handle.dataset, self.backend
        batch = dataset.foreseen(backend, inputs[1].ravel()) if self.forms == ((),) else None
        if batch is None:
            rows = chosen_rows(dataset.view.shape[0], self.forms, inputs[1:])
            batch = dataset.fetch(backend, rows, partial(self._longer_vector, node, inputs[-1]))
        outputs[0][0] = batch

    def _longer_vector(self, node: fw.Apply, index: np.ndarray) -> np.ndarray | None:
        """The vector that the index is cut from: a shared variable, a constant, or an ndarray of the caller's."""
        if self.forms != ((),):
            return None
        variable = node.inputs[1]
        while variable.owner and variable.owner.inputs and getattr(variable.owner.inputs[0], "ndim", 0) == 1:
            variable = variable.owner.inputs[0]
        candidates: list[Any] = [getattr(getattr(variable, "container", variable), "data", None), index.base]
        for vector in candidates:
            if hasattr(vector, "dtype") and vector.dtype.kind in "iu" and vector.ndim == 1:
                return np.asarray(vector)
        return None

    def __str__(self) -> str:
        return f"Fetch{{{self.handle}}}"


@stable_name
class FetchRun(Fetch, _Lends):
    """The rows of slices without a step. It is a view where they lie together already, as on `theano.shared`.

    Rows that are published take a bounds check in C, and `perform` does the same in Python. For an array that the user
    may write to, the C code queues the copy and goes on, so that the host queues the kernels meanwhile. `AwaitUploads`
    then ends the copy before the call returns. A function without that Op waits here.
    """

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        forecast().tell_ledger()
        dataset, backend = self.handle.dataset, self.backend
        rows: Any = chosen_rows(dataset.view.shape[0], self.forms, inputs[1:])
        batch = dataset.published[backend].hit(rows.start, rows.stop)
        outputs[0][0] = dataset.lend(backend, rows) if batch is None else batch

    def make_thunk(
        self,
        node: fw.Apply,
        storage_map: StorageMap,
        compute_map: StorageMap,
        no_recycling: Variables,
        impl: str | None = None,
    ) -> Any:
        if not fw.compiles_snippets(impl):
            return super().make_thunk(node, storage_map, compute_map, no_recycling, impl)
        self.prepare_node(node, storage_map, compute_map, "c")
        cells: Iterator[Any] = iter(storage_map[variable] for variable in node.inputs[1:])
        slices = tuple(tuple(next(cells) if is_given else None for is_given in form[:2]) for form in self.forms)
        handle, backend, is_awaited_later = self.handle, self.backend, awaits_uploads(node)
        account, generation = ledger(), -1

        def miss(state: list[Any]) -> Any:
            nonlocal generation
            dataset = handle.dataset
            if generation != account.generation:
                forecast().tell_ledger()
                generation = account.generation
                # Only now, so that the forecast sees a function's first call.
                state[0] = weakref.ref(dataset.published[backend])
            rows = range(dataset.view.shape[0])
            for start, stop in slices:
                rows = rows[start and start[0] : stop and stop[0]]
            return dataset.lend(backend, rows, is_awaited_later)

        # The garbage collector can't see into a thunk, so `miss` is given this and doesn't refer to it.
        argument = [None, slices, is_awaited_later, miss]
        output = storage_map[node.outputs[0]], compute_map[node.outputs[0]]
        return fw.c_thunk(published.c_code(), "output = fetch_run(input);", argument, *output)

    def reads_writable_array(self) -> bool:
        """Whether, with today's data, the card copies its rows from an array that the user may write to."""
        with contextlib.suppress(IndexError):  # a slice of columns that aren't there yet
            view = self.handle.dataset.view
            return self.backend.overlaps and view.in_memory is not None and can_change(view)
        return False


@stable_name
class FetchWhole(_Lends):
    """All rows, as a view of the slab, since a copy would double its memory. On the CPU it is of the user's ndarray."""

    __props__ = ("handle", "type", "on_gpu", "companions")
    view_map = {0: [0]}  # noqa: RUF012 (the pickles of the first release have only the token)
    needed_by = ""  # the Op that can't be split; the pickles of the first release name none

    def __init__(self, dataset: Dataset, type: fw.TensorType, companions: tuple[Dataset, ...], needed_by: str) -> None:
        super().__init__(dataset, type)
        self.needed_by = needed_by
        self.companions = tuple(other.handle for other in companions)

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        forecast().tell_ledger()
        companions = [other.dataset for other in self.companions]
        outputs[0][0] = self.handle.dataset.whole(self.backend, companions, self.needed_by)

    def infer_shape(self, node: fw.Apply, shapes: Sequence[Variables]) -> list[tuple[fw.Variable, ...]]:
        return [tuple(DataShape(self.handle.dataset, self.type.ndim)(node.inputs[0], return_list=True))]

    def __str__(self) -> str:
        return f"FetchWhole{{{self.handle}}}"


@stable_name
@fw.runs_in_python
class DataShape(fw.Op):
    """A dataset's lengths at the time of the call, since `set_value` may change them."""

    __props__ = ("handle", "ndim")

    def __init__(self, dataset: Dataset, ndim: int) -> None:
        self.handle = dataset.handle
        self.ndim = ndim

    def make_node(self, token: fw.Variable) -> fw.Apply:
        return fw.Apply(self, [token], [fw.T.lscalar() for _ in range(self.ndim)])

    def perform(self, node: fw.Apply, inputs: list[Any], outputs: list[Cell]) -> None:
        for output, length in zip(outputs, self.handle.dataset.view.shape):
            output[0] = np.array(length, np.int64)

    def do_constant_folding(self, *place: object) -> bool:
        return False

    def __str__(self) -> str:
        return f"DataShape{{{self.handle}}}"
