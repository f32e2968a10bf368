"""Pieces of C on Python objects, compiled and cached by Theano.

An Op that has `c_code` itself is pickled into the key of Theano's cache, and with it any dataset that it refers to. So
such an Op makes its thunk from a snippet instead, which is the same module for every dataset and dtype.
"""

from __future__ import annotations

from typing import Any

from gpuslab.framework.homes import Apply, COp, generic


class Snippet(COp):
    """An Op whose `code` sets `output`, a new reference or NULL, from the object `input`."""

    __props__ = ("support_code", "code")

    def __init__(self, support_code: str, code: str) -> None:
        self.support_code, self.code = support_code, code

    def make_node(self, given: Any) -> Apply:
        return Apply(self, [given], [generic()])

    def c_support_code(self, **options: object) -> str:
        return self.support_code

    def c_code(self, node: Apply, name: str, inputs: list[str], outputs: list[str], sub: dict[str, str]) -> str:
        return f"""{{
            PyObject *input = {inputs[0]}, *output = NULL;
            {self.code}
            if (!output) {sub["fail"]}
            Py_XDECREF({outputs[0]});
            {outputs[0]} = output;
        }}"""

    def c_code_cache_version(self) -> tuple[int, ...]:
        return (1,)

    def perform(self, *arguments: object) -> None:
        raise NotImplementedError


def c_thunk(
    support_code: str, code: str, argument: object, cell: list[Any], is_computed: list[bool] | None = None
) -> Any:
    """A thunk that runs a snippet on `argument` and puts the result in `cell`. Theano's machine calls it from C."""
    node = Snippet(support_code, code).make_node(generic())
    given, result = node.inputs[0], node.outputs[0]
    return node.op.make_c_thunk(node, {given: [argument], result: cell}, {result: is_computed or [False]}, [])
