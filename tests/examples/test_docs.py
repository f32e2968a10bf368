"""Runs the manual's Python, and its gpuslab commands, on small files with the names that it uses."""

import contextlib
import doctest
import importlib
import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest
import s3fs
import theano
import theano.tensor as T
import zarr
from PIL import Image

import gpuslab
from tests import servers
from tests.support import command_line, sample, slow

pytestmark = pytest.mark.examples

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted(CHECKOUT.glob("docs/*.md"))
LONG_PAGES = ("clusters.md", "recipes.md")  # their code starts a server, or compiles many models


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def program(tmp_path, monkeypatch):
    """What the snippets take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    images, labels = sample((2000, 784)) / 120, sample((2000,), "int32") % 10
    Path("parts").mkdir()
    files = {"train_f": images, "train_t": labels, "parts/1": images, "parts/2": images}
    for name, array in {**files, "points": sample((900, 3)), "lengths": [9] * 100}.items():
        np.save(name, array)
    with h5py.File("data.h5", "w") as file:
        file["images"], file["labels"] = images, labels
    zarr.save_array("images.zarr", images, chunks=(100, 784))
    zarr.save_array("t2m.zarr", sample((400, 8, 16)), chunks=(24, 8, 16))
    for name, depth in {"scan1": 70, "scan2": 96}.items():
        np.save(name, sample((depth, 80, 80), "int16"))
        np.save(name.replace("scan", "mask"), sample((depth, 80, 80), "bool"))
    for number, name in enumerate(["cat", "dog"] * 3):
        Path(f"photos/{name}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample((80, 100 + number, 3), "uint8")).save(f"photos/{name}/{number}.jpg")
    X, Y, weights = T.fmatrix(), T.ivector(), theano.shared(np.zeros((784, 10), "float32"))
    cost = T.nnet.categorical_crossentropy(T.nnet.softmax(X.dot(weights)), Y).mean()
    model = {"X": X, "Y": Y, "cost": cost, "updates": [(weights, weights - 0.1 * T.grad(cost, weights))]}
    return {
        "np": np,
        "theano": theano,
        "T": T,
        "gpuslab": gpuslab,
        "i": T.lscalar(),
        "B": 128,
        "mask": labels == 0,
        **model,
    }


@pytest.mark.parametrize(
    "page",
    [slow(page) if page.name in LONG_PAGES else page for page in PAGES if blocks(page, "python")],
    ids=lambda page: page.name,
)
def test_python(page, program, tmp_path):
    with contextlib.ExitStack() as stack:
        if "s3://" in page.read_text():
            (tmp_path / "s3").mkdir()
            program["options"] = servers.s3_options(stack.enter_context(servers.s3_server(tmp_path / "s3")))
            s3fs.S3FileSystem(**program["options"]).put("images.zarr", "bucket/images.zarr", recursive=True)
        if page.name == "recipes.md":  # which takes for granted only what it says
            program = {"options": program["options"]}
            importlib.import_module("examples.old_lasagne")
            assert command_line(*shlex.split(blocks(page, "sh")[0])[1:]).returncode == 0
        for block in blocks(page, "python"):
            exec(block, program)
    if page.name == "recipes.md":
        names = gpuslab.open("predictions.h5:/names")
        assert sorted(names) == sorted(str(path.relative_to("photos")) for path in Path("photos").glob("*/*"))
        np.testing.assert_allclose(gpuslab.open("predictions.h5:/p").sum(1), np.ones(len(names)), rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in gpuslab.__all__ if not name.startswith("Gpuslab")])
def test_a_public_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"gpuslab": gpuslab, "np": np, "theano": theano}
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(getattr(gpuslab, name).__doc__, names, name, None, 0)
    )
    assert (result.failed, result.attempted > 0) == (0, True)


def test_the_readmes_change(program):
    lines = blocks(PAGES[0], "diff")[0].splitlines()
    program.update(x=program["X"], cost=program["X"].sum(), updates=[])
    results = []
    for left_out in "+-":
        exec("\n".join(line[1:] for line in lines if line[0] != left_out), program)
        results.append(program["train"](3))
    assert results[0] == results[1]


def test_commands(program):
    Path("train.py").touch()
    lines = dict.fromkeys(line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    for line in (line for line in lines if line.startswith("gpuslab ")):
        done = command_line(*shlex.split(line.replace("--wait-for 6GiB", ""))[1:])
        assert done.returncode == 0, done.stderr
    for command, _, output in (block.partition("\n") for page in PAGES for block in blocks(page, "console")):
        assert command_line(*shlex.split(command)[2:]).stdout == output


def test_links_and_the_reference():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / name if name else page).read_text())
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], page
    reference = (CHECKOUT / "docs/reference.md").read_text()
    assert [name for name in gpuslab.__all__ if f"`{name}" not in reference] == []
