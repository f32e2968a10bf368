"""The classes and functions that Theano, Theano-PyMC and Aesara have in common, each from where that one keeps it."""

# ruff: noqa: F401
# mypy: ignore-errors
from gpuslab.framework import choose, project_of

PROJECT = project_of(choose("A dataset variable"))

if PROJECT == "Aesara":
    import aesara as core
    import aesara.tensor as T
    from aesara.compile import Function
    from aesara.compile.builders import OpFromGraph
    from aesara.compile.ops import ViewOp
    from aesara.compile.sharedvalue import shared
    from aesara.graph.basic import Apply, Constant, NoParams, Variable, io_toposort
    from aesara.graph.basic import graph_inputs as roots_of
    from aesara.graph.features import AlreadyThere, Feature, ReplaceValidate
    from aesara.graph.fg import FunctionGraph
    from aesara.graph.op import Op as StockOp
    from aesara.graph.op import get_test_value
    from aesara.graph.rewriting.basic import GraphRewriter, MergeOptimizer, copy_stack_trace
    from aesara.graph.utils import MethodNotDefined, Scratchpad, add_tag_trace
    from aesara.link.basic import Container
    from aesara.link.c.op import COp
    from aesara.link.c.type import generic
    from aesara.raise_op import Assert
    from aesara.scalar import scalar_minimum
    from aesara.scan import utils as scan_utils
    from aesara.scan.op import Scan
    from aesara.tensor.basic import Join, MakeVector, ScalarFromTensor
    from aesara.tensor.elemwise import CAReduce, DimShuffle, Elemwise
    from aesara.tensor.exceptions import NotScalarConstantError
    from aesara.tensor.math import Argmax, Dot, MaxAndArgmax
    from aesara.tensor.rewriting.shape import ShapeFeature
    from aesara.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
    from aesara.tensor.shape import Unbroadcast as Rebroadcast
    from aesara.tensor.sharedvar import TensorSharedVariable
    from aesara.tensor.subtensor import AdvancedSubtensor, AdvancedSubtensor1, Subtensor, get_idx_list
    from aesara.tensor.type import TensorType
    from aesara.tensor.type_other import MakeSlice, NoneConst, NoneTypeT, SliceConstant, SliceType
    from aesara.tensor.var import TensorVariable

    change_input, BATCH_NORM = FunctionGraph.change_node_input, "aesara.tensor.nnet.batchnorm"
else:
    import theano as core
    import theano.tensor as T
    from theano.compile.builders import OpFromGraph
    from theano.compile.ops import Rebroadcast, Shape, Shape_i, SpecifyShape, ViewOp
    from theano.compile.sharedvalue import shared  # a program may put a wrapper under `theano.shared`
    from theano.tensor.basic import Dot, Join, MaxAndArgmax, NotScalarConstantError, Reshape, ScalarFromTensor
    from theano.tensor.elemwise import CAReduce, DimShuffle, Elemwise
    from theano.tensor.opt import Assert, MakeVector, ShapeFeature
    from theano.tensor.sharedvar import TensorSharedVariable
    from theano.tensor.subtensor import AdvancedSubtensor, AdvancedSubtensor1, Subtensor, get_idx_list
    from theano.tensor.type import TensorType
    from theano.tensor.type_other import MakeSlice, NoneConst, NoneTypeT, SliceConstant, SliceType
    from theano.tensor.var import TensorVariable

    if PROJECT == "Theano":
        from theano.compile.function_module import Function, std_fgraph
        from theano.gof import Apply, Constant, Container, FunctionGraph, Variable
        from theano.gof import Op as COp
        from theano.gof import Op as StockOp
        from theano.gof.graph import NoParams, io_toposort
        from theano.gof.graph import inputs as roots_of
        from theano.gof.op import get_test_value
        from theano.gof.opt import MergeOptimizer, copy_stack_trace
        from theano.gof.opt import Optimizer as GraphRewriter
        from theano.gof.toolbox import AlreadyThere, Feature, ReplaceValidate
        from theano.gof.type import generic
        from theano.gof.utils import MethodNotDefined, add_tag_trace
        from theano.gof.utils import scratchpad as Scratchpad
        from theano.scalar import minimum as scalar_minimum
        from theano.scan_module import scan_utils
        from theano.scan_module.scan_op import Scan
    else:
        from theano.compile.function.types import Function, std_fgraph
        from theano.graph.basic import Apply, Constant, NoParams, Variable, io_toposort
        from theano.graph.basic import graph_inputs as roots_of
        from theano.graph.fg import FunctionGraph
        from theano.graph.op import COp, get_test_value
        from theano.graph.op import Op as StockOp
        from theano.graph.opt import GlobalOptimizer as GraphRewriter
        from theano.graph.opt import MergeOptimizer, copy_stack_trace
        from theano.graph.toolbox import AlreadyThere, Feature, ReplaceValidate
        from theano.graph.type import generic
        from theano.graph.utils import MethodNotDefined, Scratchpad, add_tag_trace
        from theano.link.basic import Container
        from theano.scalar import scalar_minimum
        from theano.scan import utils as scan_utils
        from theano.scan.op import Scan

    change_input, BATCH_NORM = FunctionGraph.change_input, "theano.tensor.nnet.bn"
