"""A framework of a version that gpuslab doesn't know is refused, and one that it knows isn't."""

import pytest

from tests.support import run_python

PROGRAM = """
import sys
sys.path.insert(0, sys.argv[1])
import gpuslab
try:
    {use}
except gpuslab.GpuslabError as error:
    print(error)
print(gpuslab.open([4, 5])[1])
"""
USES = {
    "load": "import {name}; gpuslab.load([4, 5])",
    "backend": "gpuslab.load([4, 5], backend='{name}')",
    "auto first": "import gpuslab.auto, {name}",
    "auto last": "import {name}, gpuslab.auto",
    "Feed": "import {name}; gpuslab.Feed",
}


def output_with(folder, name, version, use):
    (folder / f"{name}.py").write_text(f"__version__ = {version!r}")
    return run_python(PROGRAM.format(use=use.format(name=name)), folder)


@pytest.mark.parametrize(
    ("name", "version", "use"),
    [
        ("theano", "1.0.4", "load"),
        ("theano", "1.1.0", "auto first"),
        ("theano", "0.9.0.dev-c697eeab", "backend"),
        ("aesara", "2.8.12", "auto last"),
        ("pytensor", "2.31.7", "auto first"),
        ("pytensor", "4.0.0", "Feed"),
    ],
)
def test_another_version_is_refused(tmp_path, name, version, use):
    message, row = output_with(tmp_path, name, version, USES[use]).splitlines()
    assert f"doesn't work with {name} {version}. Install one of 'theano==1.0.5'" in message and row == "5"


@pytest.mark.parametrize(
    ("name", "version", "project"), [("theano", "1.0.5+12.geb6a412", "Theano"), ("pytensor", "3.5.0rc1", "PyTensor")]
)
def test_a_development_version_is_taken(tmp_path, name, version, project):
    use = "print(gpuslab.framework.project_of('{name}'))"
    assert output_with(tmp_path, name, version, use).split() == [project, "5"]
