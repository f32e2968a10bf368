"""The line of the user's code that a variable comes from."""

from __future__ import annotations

import collections
import os

import gpuslab
from gpuslab.framework import fw

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (fw.core, gpuslab))


def nearest_line(variable: fw.Variable) -> str:
    """Many rewrites drop a variable's trace. Then what uses it, or what it is made from, has to tell."""
    queue, seen = collections.deque([variable]), {variable}
    while queue:
        variable = queue.popleft()
        for trace in getattr(variable.tag, "trace", ()):
            for file, number, _, source in reversed(trace):
                if not file.startswith(_LIBRARIES):
                    return f"{os.path.basename(file)}:{number}: {(source or '').strip()}"
        clients = [client for client, _ in getattr(variable, "clients", ()) if client != "output"]
        made_from = variable.owner.inputs if variable.owner else []
        neighbours = [x for x in [*(out for node in clients for out in node.outputs), *made_from] if x not in seen]
        seen.update(neighbours)
        queue += neighbours
    return ""
