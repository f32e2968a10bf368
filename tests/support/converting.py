"""Running `convert`."""

from gpuslab.tools.writing.conversion import convert

DEFAULTS = {"dtype": None, "chunk_rows": None, "compression": None, "shuffle": None, "force": False}


def converted(*names, **options):
    return convert(list(map(str, names[:-1])), str(names[-1]), **{**DEFAULTS, **options})
