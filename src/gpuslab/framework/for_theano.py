"""What gpuslab needs of Theano or Theano-PyMC. `for_aesara` and `for_pytensor` have the same names."""

from __future__ import annotations

import contextlib
import copy
import sys
import traceback
from types import FrameType
from typing import Any, Callable, Sequence

from gpuslab.framework import homes
from gpuslab.framework.c_snippets import c_thunk
from gpuslab.framework.homes import (
    PROJECT,
    AdvancedSubtensor,
    AdvancedSubtensor1,
    Apply,
    Assert,
    CAReduce,
    Constant,
    Container,
    DimShuffle,
    Elemwise,
    Function,
    Join,
    MakeSlice,
    MakeVector,
    MethodNotDefined,
    NoneConst,
    NoneTypeT,
    OpFromGraph,
    Rebroadcast,
    Reshape,
    ScalarFromTensor,
    Scan,
    Scratchpad,
    Shape,
    Shape_i,
    SliceConstant,
    SliceType,
    SpecifyShape,
    Subtensor,
    T,
    TensorSharedVariable,
    TensorType,
    TensorVariable,
    Variable,
    ViewOp,
    add_tag_trace,
    copy_stack_trace,
    core,
    get_idx_list,
    get_test_value,
    io_toposort,
    roots_of,
    scan_utils,
    shared,
)
from gpuslab.framework.scan_parts import ScanParts
from gpuslab.framework.source_graph import SourceGraph, attached_source

IS_THEANO = PROJECT == "Theano"  # and not a fork of it
TYPES_HOLD_LENGTHS = False
PASSING_ON = (Assert, Rebroadcast, SpecifyShape, ViewOp)
REDUCTIONS = (CAReduce, homes.MaxAndArgmax)
_FUNCTION = sys.modules[f"{core.__name__}.compile.function"].function.__code__
_SCAN = sys.modules["theano.scan_module.scan" if IS_THEANO else f"{core.__name__}.scan.basic"].scan.__code__


class _ForksOp(homes.StockOp):
    """Lets gpuslab's Ops define `infer_shape` without the graph, which the forks pass first."""

    def __init_subclass__(cls) -> None:
        if own := vars(cls).get("infer_shape"):
            cls.infer_shape = lambda op, graph, node, shapes: own(op, node, shapes)


if IS_THEANO:
    from theano.tensor.subtensor import AdvancedBooleanSubtensor

Op: Any = homes.StockOp if IS_THEANO else _ForksOp
_BY_ARRAYS = (AdvancedSubtensor, AdvancedBooleanSubtensor) if IS_THEANO else (AdvancedSubtensor,)
MissingTestValue = AttributeError if IS_THEANO else core.graph.utils.TestValueError
_change_flags = core.configparser.change_flags if IS_THEANO else core.config.change_flags


def infer_shape(op: Op, node: Apply, shapes: Sequence[Any]) -> Any:
    return op.infer_shape(node, shapes) if IS_THEANO else op.infer_shape(homes.FunctionGraph([], []), node, shapes)


def pushes_argmax_down() -> bool:
    """Whether the optimizer takes the argmax of a sigmoid, say, among its arguments."""
    return f"{core.__name__}.tensor.nnet" in sys.modules


def with_pattern(variable: Variable, pattern: Sequence[bool]) -> Variable:
    return T.patternbroadcast(variable, pattern)


def gpu_has_started() -> bool:
    gpuarray = sys.modules.get("theano.gpuarray")
    return gpuarray is not None and gpuarray.gpuarray_shared_constructor in core.compile.shared.constructors


def shared_on_host(array: object, name: str) -> Any:
    variable = shared(array, name=name, borrow=True, target="cpu")
    variable.tag.target = "cpu"  # or the optimizer uploads all of it in each call
    return variable


def uploaded(array: object) -> Any:
    """A copy on the default card, made as Theano makes it."""
    return core.gpuarray.pygpu.array(array, context=core.gpuarray.get_context(None))


def register_shared(kind: type, convert: Callable[..., Any]) -> None:
    def constructor(value: object, **options: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"not a {kind.__name__}")  # Theano then tries its next constructor
        return convert(value, **options)

    core.compile.shared_constructor(constructor)


def precede_shared(take: Callable[..., Any]) -> None:
    """Offer each value of `shared` to `take` first, which gives a variable or None."""

    def constructor(value: object, **options: Any) -> Any:
        if (variable := take(value, **options)) is None:
            raise TypeError("not taken")
        return variable

    class Constructors(list):
        """The last is tried first, and a GPU that starts later appends its own."""

        def append(self, other: object) -> None:
            self.insert(self.index(constructor) if constructor in self else len(self), other)

    shared.constructors = Constructors(shared.constructors)
    core.compile.shared_constructor(constructor)


def shared_array_classes() -> list[Any]:
    """The classes of shared variables that define `set_value` for arrays."""
    gpuarray = sys.modules.get("theano.gpuarray.type")
    return [core.compile.SharedVariable, *([gpuarray.GpuArraySharedVariable] if gpuarray else [])]


def takes_any_rows(kind: Any) -> bool:
    """Whether this is the type of an array on the host or the default card, with no fixed length other than 1."""
    return isinstance(kind, TensorType) or getattr(kind, "context_name", "") is None


def source_graph(maker: Any) -> SourceGraph | None:
    """A function's graph before any rewrite, if that is known."""
    if maker.accept_inplace:  # a copy, whose maker has the rewritten graph only
        return attached_source(maker.fgraph)
    updates = {place: spec.update for place, spec in enumerate(maker.inputs) if spec.update is not None}
    return SourceGraph([spec.variable for spec in maker.inputs], [spec.variable for spec in maker.outputs], updates)


class Rewriter(homes.GraphRewriter):
    """Gives a graph the outputs that `rewrite(graph)` gives, unless that is None."""

    def __init__(self, name: str, rewrite: Callable[[Any], Sequence[Variable] | None]) -> None:
        self._reason, self._rewrite = name, rewrite

    def add_requirements(self, graph: Any) -> None:
        graph.attach_feature(homes.ReplaceValidate())

    def after_merging(self, graph: Any) -> None:
        self.add_requirements(graph)
        homes.MergeOptimizer()(graph)
        self(graph)

    def apply(self, graph: Any) -> None:
        no_traces = {"traceback.limit" if IS_THEANO else "traceback__limit": 0}
        with _change_flags(warn_float64="ignore", compute_test_value="off", **no_traces):
            outputs = self._rewrite(graph)
        for node in set(io_toposort([], outputs or [])) - graph.apply_nodes:
            # A slice's `None` is one constant for the whole process, and a graph owns what it takes.
            node.inputs[:] = [each.clone() if each is NoneConst else each for each in node.inputs]
        for place, new in enumerate(outputs or ()):
            homes.change_input(graph, "output", place, new, reason=self._reason)
        graph.validate()


def rewrite_first(name: str, applies: Callable[[Any], bool], rewrite: Callable[[Any], Sequence[Variable]]) -> None:
    """Register a rewrite that gives a graph's new outputs. It runs first wherever it applies, with any optimizer."""

    class Feature(homes.Feature):
        def on_attach(self, graph: Any) -> None:
            if not _is_scans_probe() and applies(graph):
                Rewriter(name, rewrite).after_merging(graph)
            raise homes.AlreadyThere  # so that the graph and its pickles don't keep the feature

    homes.std_fgraph.features.append(Feature)


def _is_scans_probe() -> bool:
    """Whether this function is the one that `scan` compiles only to find its step's shared variables."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((frame.f_back for frame in frames if frame.f_code is _FUNCTION), None)
    return caller is not None and caller.f_code is _SCAN


def rewrite_last(name: str, rewrite: Callable[[Any], Sequence[Variable] | None]) -> None:
    """Register a rewrite that gives a graph's new outputs or None. It runs after the optimizer's last merge."""
    core.compile.optdb.register(name, Rewriter(name, rewrite), 101, "fast_run", "fast_compile")


def keep_with(graph: Any, kept: object) -> None:
    """Keep an object alive for as long as a graph that is being compiled, its copies and its pickles, and no longer."""
    for variable in graph.inputs:
        variable.tag.gpuslab_kept = kept


def runs_in_python(op: Any) -> Any:
    return op


def compiles_snippets(impl: str | None) -> bool:
    """Whether a thunk of this kind may come from `c_thunk`."""
    return impl != "py" and bool(core.config.cxx)


def computes_test_values() -> bool:
    return core.config.compute_test_value != "off"


def retry_test_values(cut: Callable[[Any], Any]) -> None:
    """Have the forks try an Op that fails on its inputs' test values on `cut` of each. PyMC3 needs test values."""
    if IS_THEANO:
        return
    ordinary = core.graph.op.compute_test_value

    def compute_test_value(node: Apply) -> None:
        try:
            ordinary(node)
        except (AssertionError, IndexError, ValueError):
            twin = Apply(node.op, [each.type() for each in node.inputs], [each.type() for each in node.outputs])
            for old, new in zip(node.inputs, twin.inputs):
                with contextlib.suppress(MissingTestValue):
                    new.tag.test_value = cut(old.get_test_value())
            ordinary(twin)
            for old, new in zip(node.outputs, twin.outputs):
                old.tag.test_value = new.tag.test_value

    def pairs_to_compare(*variables: Variable) -> list[Any]:
        """`grad` checks that a gradient's test value has the shape of its variable's."""
        return [tuple(map(cut, pair)) for pair in core.graph.op.get_test_values(*variables)]

    core.graph.op.compute_test_value, core.gradient.get_test_values = compute_test_value, pairs_to_compare


def asks_for_a_test_value(frame: FrameType) -> bool:
    """Whether this caller of `get_value` wants a value to build the graph with. Its arguments don't tell."""
    asking = homes.StockOp._get_test_value if IS_THEANO else core.compile.SharedVariable.get_test_value
    return frame.f_code is asking.__code__


def without_test_values() -> Any:
    return _change_flags(compute_test_value="off")


def nodes_of(outputs: Sequence[Variable], inputs: Sequence[Variable] = ()) -> list[Apply]:
    """The nodes between `inputs`, or the graph's roots, and `outputs`, in an order that they can run in."""
    return io_toposort([*roots_of(outputs, blockers=inputs), *inputs], outputs)


def symbolic_shapes(outputs: Sequence[Variable]) -> Callable[[Variable], Sequence[Variable]]:
    """Gives the lengths of any variable in this graph, as expressions of the graph's roots."""
    feature = homes.ShapeFeature()
    feature.on_attach(graph := homes.FunctionGraph([], []))
    for node in nodes_of(outputs):
        feature.on_import(graph, node, None)
    return lambda variable: feature.shape_of.get(variable) or feature.shape_tuple(variable)


def on_fewer_rows(node: Apply, inputs: Sequence[Variable]) -> Sequence[Variable]:
    """A node's outputs for a part of its inputs' rows. A length that was a narrower constant may be an int64 now."""
    return inputs[:1] if isinstance(node.op, SpecifyShape) else node.clone_with_new_inputs(inputs, strict=False).outputs


def is_dot(node: Apply) -> bool:
    return isinstance(node.op, homes.Dot)


def minimum_along(values: Variable, axes: Sequence[int]) -> Variable:
    """The minimum along some axes, as one Op that negates nothing."""
    return CAReduce(homes.scalar_minimum, tuple(axes))(values)


def constant_of(variable: Variable) -> Any:
    """The value of a constant scalar, or of an array that is full of one. Else None."""
    try:
        return T.get_scalar_constant_value(variable).item()
    except (homes.NotScalarConstantError, AttributeError):
        return None


def join_axis(node: Apply) -> int | None:
    return constant_of(node.inputs[0])


def take_axis(op: Op, inputs: Sequence[Variable]) -> int | None:
    """The axis that this Op indexes by a vector, if that is all that it does."""
    return 0 if type(op) is AdvancedSubtensor1 else None


def advanced_entries(op: Op, inputs: Sequence[Variable]) -> list[Any] | None:
    """The index of an Op that reads by arrays, as slices, None and variables. None for another Op."""
    if type(op) not in _BY_ARRAYS:
        return None
    return _entries(inputs[1:])


def index_entries(node: Apply) -> list[Any] | None:
    """The index of any Op that reads or writes by an advanced index, as in `advanced_entries`."""
    return _entries(node.inputs[1 + ("Inc" in type(node.op).__name__) :])


def _entries(indices: Sequence[Variable]) -> list[Any] | None:
    entries = list(map(_entry, indices))
    return None if any(isinstance(getattr(entry, "type", None), SliceType) for entry in entries) else entries


def _entry(index: Variable) -> Any:
    if isinstance(index, SliceConstant):
        bounds = (index.data.start, index.data.stop, index.data.step)
        return slice(*(None if bound is None else T.constant(bound) for bound in bounds))
    if index.owner and isinstance(index.owner.op, MakeSlice):
        return slice(*map(_entry, index.owner.inputs))
    return None if isinstance(index.type, NoneTypeT) else index


def indexed(op: Op, array: Variable, entries: Sequence[Any]) -> Variable:
    return op(array, *entries)


def perform(node: Apply, inputs: Sequence[Any]) -> list[Any]:
    outputs: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    parameters = node.run_params()
    node.op.perform(node, inputs, outputs, *([] if parameters is homes.NoParams else [parameters]))
    return [cell[0] for cell in outputs]


def expanded(node: Apply) -> Sequence[Variable] | None:
    """An Op that stands for a graph, as that graph."""
    if isinstance(node.op, OpFromGraph):
        return core.clone(node.op.local_outputs, dict(zip(node.op.local_inputs, node.inputs)))
    return expanded_batch_norm(node)


def expanded_batch_norm(node: Apply) -> Sequence[Variable] | None:
    if type(node.op).__module__ != homes.BATCH_NORM:
        return None
    module, arguments = sys.modules[homes.BATCH_NORM], [node] if IS_THEANO else [None, node]
    rewrites = (getattr(module, f"local_abstract_batch_norm_{kind}") for kind in ("train", "train_grad", "inference"))
    return next(filter(None, (rewrite.transform(*arguments) for rewrite in rewrites)), None)


def runs_a_fixed_course(op: Scan) -> bool:
    """Whether a scan has no `until`, and updates no shared variable."""
    return not op.as_while and not op.n_shared_outs


def inner_graph(op: Scan) -> tuple[Sequence[Variable], Sequence[Variable]]:
    return op.inputs, op.outputs


def scan_like(op: Scan, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Scan:
    """The same scan with another inner graph, which may have more non-sequences."""
    return Scan(*scan_utils.reconstruct_graph(inputs, outputs), copy.copy(op.info))


def inner_outputs(op: Scan) -> Sequence[Variable]:
    return op.outputs


def scan_parts(op: Scan, inputs: Sequence[Variable], unused: list[int]) -> ScanParts:
    _, removed = scan_utils.scan_can_remove_outs(op, unused)
    given, results, info, outer, places = scan_utils.compress_outs(op, removed, list(inputs))
    return ScanParts(given, results, outer, places, lambda *graph: Scan(*scan_utils.reconstruct_graph(*graph), info))
