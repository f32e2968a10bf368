"""Makes the compilers quick, for the tests and their child processes. A cold run spends most of its time in them."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
from filelock import FileLock

# Nearly all of a Theano module's time goes into these, and into optimizing code that the tests hardly run.
HEADERS = ["Python.h", "iostream", "math.h", "numpy/arrayobject.h", "numpy/arrayscalars.h"]
FLAGS = ["-O0", "-g0", "-march=x86-64"]
THEANOS_FLAGS = ["-fno-math-errno", "-DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION", "-m64", "-fPIC"]


def is_installed(project):
    """By the project's name, since Theano and Theano-PyMC are imported by the same."""
    return any(importlib.metadata.distributions(name=project))


def compile_quickly():
    cache = Path(os.environ.get("GPUSLAB_TEST_CACHE") or Path(sys.prefix) / "test-cache")
    cache.mkdir(parents=True, exist_ok=True)
    header = cache / "common.h"
    with FileLock(cache / "lock"):
        if not header.with_suffix(".h.gch").exists():
            header.write_text("".join(f"#include <{name}>\n" for name in HEADERS))
            folders = [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
            subprocess.run(["g++", "-x", "c++-header", *FLAGS, *THEANOS_FLAGS, *folders, header], check=True)
        if (gold := shutil.which("ld.gold")) and not (cache / "ld").is_symlink():
            (cache / "ld").symlink_to(gold)  # it takes a third off a module's time
    os.environ["COMPILER_PATH"] = str(cache)  # where g++ looks first for its linker
    given = os.environ.get("THEANO_FLAGS", "")
    device = ["cpu", *re.findall(r"\bdevice=([a-z]+)", given)][-1]
    # A folder for each device, so that runs side by side don't wait for each other's lock.
    option = "gcc.cxxflags" if is_installed("Theano") else "gcc__cxxflags"
    ours = f"base_compiledir={cache / device},{option}={' '.join(FLAGS)} -include {header}"
    for name in ("THEANO_FLAGS", "AESARA_FLAGS"):
        os.environ[name] = f"{os.environ.get(name, '')},{ours}".lstrip(",")
    os.environ["POCL_CACHE_DIR"] = str(cache / "pocl")
    os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "0"  # or a kernel is compiled for each size of launch
