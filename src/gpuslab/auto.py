"""Makes `theano.shared` page what is too large: `import gpuslab.auto`, or `python -m gpuslab.auto train.py ARGS`."""

import importlib
import sys
from typing import Any

from gpuslab import framework

if __name__ == "__main__":
    from gpuslab.cli.script import run_as_python

    importlib.import_module("gpuslab.auto")  # under its own name, so that the script's import does nothing more
    run_as_python(sys.argv[1:])
else:
    from gpuslab.framework.arrival import when_imported

    def _map_large_files(numpy: Any) -> None:
        from gpuslab.sources.opening.large_npy import mapping_large_files, sparing_mapped_files

        numpy.load, numpy.save = mapping_large_files(numpy.load), sparing_mapped_files(numpy.save)

    def _take_over(name: str) -> None:
        framework.choose("gpuslab.auto", name)
        importlib.import_module("gpuslab.graph.variable.automatic")

    when_imported(["numpy"], lambda name: _map_large_files(sys.modules[name]))
    when_imported(framework.NAMES, _take_over)
