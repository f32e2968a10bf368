import os
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest

import gpuslab
from examples import digits, forecaster, segmenter
from tests.simulated_card import WITH_CARD
from tests.support import slow
from tests.support.programs import CHECKOUT, run

pytestmark = pytest.mark.examples


@pytest.mark.filterwarnings("ignore::UserWarning:lasagne", "ignore::UserWarning:theano")
@pytest.mark.parametrize("name", ["logistic_regression", slow("lasagne_convnet"), slow("denoising_autoencoder")])
def test_a_program_gives_what_its_twin_gives(tmp_path, name):
    ours = (CHECKOUT / "examples" / f"{name}.py").read_text()
    twin = re.sub(r"gpuslab\.load\((.*?)\)(\[rows\])?", r"theano.shared(np.load(\1)\2, borrow=True)", ours)
    twin = twin.replace("gpuslab.open(", "np.load(").replace("import gpuslab\n", "")
    assert "gpuslab" not in twin
    gpuslab.configure(memory="100kB")  # under a quarter of the images
    results = []
    for program in (ours, twin):
        exec(program, namespace := {"__name__": name})
        results.append(namespace["main"](digits.write(tmp_path)))
    assert results[0] == results[1]
    assert results[0]["error"] < 0.2


@pytest.mark.slow
def test_the_forecaster_beats_persistence(tmp_path):
    gpuslab.configure(memory="2MB")  # holds the field, and a seventh of its windows
    errors = forecaster.main(tmp_path)
    assert errors["forecast"] < errors["persistence"] / 2


@pytest.mark.slow
def test_the_segmenter_beats_a_threshold(tmp_path):
    errors = segmenter.main(tmp_path)
    assert errors["model"] < errors["threshold"] / 2


@pytest.mark.slow
def test_two_ranks_train_as_one_and_resume_as_three(tmp_path):
    batches = []
    for world, steps in ((2, 20), (3, 30)):
        run("mpirun", "-n", world, sys.executable, "-m", "examples.data_parallel", tmp_path, "--steps", steps)
        ranks = [np.load(tmp_path / f"rank{rank}.npz") for rank in range(world)]
        batches += [np.concatenate([rank[f"arr_{step}"] for rank in ranks]) for step in range(steps)]
        assert len({rank["weights"].tobytes() for rank in ranks}) == 1
    first_epoch = np.concatenate(batches[: 20 + 17])
    assert len(set(first_epoch)) == len(first_epoch) > 1797 - 3

    images, labels, weights = np.load(tmp_path / "images.npy"), np.load(tmp_path / "labels.npy"), np.zeros((64, 10))
    for rows in batches:  # one process, in NumPy
        scores = np.exp(images[rows] @ weights)
        errors = scores / scores.sum(1, keepdims=True) - np.eye(10)[labels[rows].astype(int)]
        weights -= 0.5 * images[rows].T @ errors / len(rows)
    np.testing.assert_allclose(ranks[0]["weights"], weights, atol=1e-5)


@pytest.mark.slow
def test_the_demo_finds_a_cuda_card_and_trains_where_theano_shared_fails(tmp_path):
    without_a_device = ["env", "THEANO_FLAGS=" + ",".join(os.environ["THEANO_FLAGS"].split(",")[-2:])]
    output = run(
        WITH_CARD, *without_a_device, "scripts/demo", "--rows", 480, "--folder", tmp_path, CARD_MEMORY=str(2**28)
    )
    assert "device=cuda\n   fails: GpuArrayException: b'cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY" in output
    epochs = re.findall(r"epoch \d: (.*held-out accuracy ([\d.]+))%", output)
    assert (len(epochs), epochs[:3]) == (6, epochs[3:])  # from the file, and from the ndarray
    assert float(epochs[-1][1]) > 50


def test_the_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    shutil.copytree(CHECKOUT / "src", tmp_path / "project/src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, tmp_path / "project")
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "./project", cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    not_python = {"gpuslab/py.typed", "gpuslab/device/published.c", "gpuslab/device/backends/cuda/native.c"}
    assert not_python <= set(zipfile.ZipFile(wheel).namelist())
    run(*pip, "install", "--no-deps", "--target", "site", wheel, cwd=tmp_path)
    for name in ("demo.py", "photographs.py"):
        shutil.copy(CHECKOUT / "examples" / name, tmp_path)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import gpuslab; print(gpuslab.__file__)", **outside)
    assert gpuslab.__version__ in run("site/bin/gpuslab", "--version", **outside)
    assert "held-out accuracy" in run(
        sys.executable, "demo.py", "--rows", 96, "--epochs", 1, "--folder", ".", **outside
    )
