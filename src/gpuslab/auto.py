"""Makes `theano.shared` page what is too large: `import gpuslab.auto`, or `python -m gpuslab.auto train.py ARGS`."""

import importlib
import sys

from gpuslab import framework

if __name__ == "__main__":
    from gpuslab.cli.script import run_as_python

    importlib.import_module("gpuslab.auto")  # under its own name, so that the script's import does nothing more
    run_as_python(sys.argv[1:])
else:
    from gpuslab.framework.arrival import when_imported

    def _take_over(name: str) -> None:
        framework.choose("gpuslab.auto", name)
        importlib.import_module("gpuslab.graph.automatic")

    when_imported(_take_over)
