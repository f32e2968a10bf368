"""The choice of a view's column.

Windows and sparse matrices are sources too, so that slices, casts, pickles and every tool take them as any array. A new
kind of sample whose samples have one shape is such a source, a subclass of `DenseColumn`, and a case here.
"""

from __future__ import annotations

from gpuslab.columns.dense import DenseColumn
from gpuslab.columns.nested import FoldedColumn, JoinedColumn
from gpuslab.columns.points import MergedColumn
from gpuslab.columns.prepared import PreparedColumn
from gpuslab.columns.sparse.column import SparseColumn
from gpuslab.columns.windows.column import WindowColumn
from gpuslab.pickles import stable_name
from gpuslab.sources.derived.folded import Folded, Merged
from gpuslab.sources.derived.joined import Joined
from gpuslab.sources.derived.prepared import OfOneView
from gpuslab.sources.derived.windows import Windows
from gpuslab.sources.formats.sparse import is_sparse
from gpuslab.sources.view import View
from gpuslab.sources.wrappers.composite import Composite


@stable_name
def column_of(view: View) -> DenseColumn:
    """The column whose samples are this view's rows. Making it reads nothing."""
    source = view.source
    if is_sparse(source):
        return SparseColumn(view)
    if isinstance(source, (Composite, Joined)):
        return JoinedColumn(view, column_of)
    if isinstance(source, OfOneView):
        return PreparedColumn(view, column_of)
    if isinstance(source, Folded):
        return FoldedColumn(view, column_of)
    if isinstance(source, Merged):
        return MergedColumn(view, column_of)
    if isinstance(source, Windows):
        return WindowColumn(view, column_of)
    return DenseColumn(view)
