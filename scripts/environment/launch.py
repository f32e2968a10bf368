"""Build the Theano environment if it is missing, choose a device, and become the given command.

Runs on the system's python3, so it uses the standard library only.
"""

import ctypes
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
ENVIRONMENT_FILE = Path(os.environ.get("GPUSLAB_ENV_FILE") or CHECKOUT / "environment.yml")

OPENCL_DEVICE = "opencl0:0"
# The fused softmax kernel doesn't compile on OpenCL, and CLBlast's gemv lets an uninitialised output's NaNs through.
REWRITES_BROKEN_ON_OPENCL = [
    "crossentropy_to_crossentropy_with_softmax_with_bias",
    "crossentropy_to_crossentropy_with_softmax",
    "local_advanced_indexing_crossentropy_onehot",
    "local_advanced_indexing_crossentropy_onehot_grad",
    "local_dot22_to_ger_or_gemv",
    "local_gemm_to_gemv",
]
CUDA_FLAGS = ["dnn.enabled=False"]  # Theano 1.0.5 predates cuDNN 8, which breaks its convolutions
CUDA_TRIAL = """
import numpy, theano, theano.gpuarray
assert theano.gpuarray.pygpu_activated
x = theano.shared(numpy.ones((2, 2), "float32"))
assert theano.dot(x + 1, x).sum().eval() == 16
"""


def say(message):
    print(f"in-env: {message}", file=sys.stderr, flush=True)


def environments_folder():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("GPUSLAB_ENV_HOME") or cache / "gpuslab").resolve()


def built_prefix():
    """The environment of today's environment.yml. Checkouts with the same file share one."""
    recipe = ENVIRONMENT_FILE.read_bytes()
    if b"- .[" in recipe:  # it takes its packages from gpuslab's own list
        recipe += (CHECKOUT / "pyproject.toml").read_bytes()
    prefix = environments_folder() / f"env-{hashlib.sha256(recipe).hexdigest()[:12]}"
    complete = prefix / ".complete"
    if not complete.exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{prefix}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                build(prefix)
                complete.touch()
    return prefix


def build(prefix):
    say(f"building {ENVIRONMENT_FILE.name} in {prefix} (once; up to 3 GB)")
    shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted build left
    with tempfile.TemporaryDirectory() as tools:
        steps = [
            ["-m", "pip", "install", "--quiet", "--target", tools, "py-rattler", "pyyaml"],
            [str(HERE / "build.py"), str(ENVIRONMENT_FILE), str(prefix)],
        ]
        variables = {**os.environ, "PYTHONPATH": tools, "PIP_ROOT_USER_ACTION": "ignore"}
        for step in steps:
            if subprocess.run([sys.executable, *step], env=variables, stdout=sys.stderr).returncode:
                sys.exit("in-env: the build failed, see above. Run the command again to retry.")


def activated(prefix):
    def prepended(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    return {
        **os.environ,
        "CONDA_PREFIX": str(prefix),
        "PATH": prepended("PATH", HERE / "bin", prefix / "bin"),
        "PYTHONPATH": prepended("PYTHONPATH", CHECKOUT / "src", HERE / "site"),
        "PYTHONNOUSERSITE": "1",
        **{
            name: f"floatX=float32,base_compiledir={prefix}/cache,{os.environ.get(name, '')}"
            for name in ("AESARA_FLAGS", "PYTENSOR_FLAGS")
        },
    }


def theano_flags(prefix, device):
    flags = [f"device={device}", "floatX=float32", f"base_compiledir={prefix / 'theano-cache'}"]
    if device.startswith("opencl"):
        flags.append("optimizer_excluding=" + ":".join(REWRITES_BROKEN_ON_OPENCL))
    if device.startswith("cuda"):
        flags += CUDA_FLAGS
    # Of two values for one flag, Theano takes the later.
    return ",".join(filter(None, [*flags, os.environ.get("THEANO_FLAGS")]))


def callers_device():
    flags = dict(flag.strip().partition("=")[::2] for flag in os.environ.get("THEANO_FLAGS", "").split(","))
    return flags.get("device")


def cuda_works(prefix):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    variables = {**activated(prefix), "THEANO_FLAGS": theano_flags(prefix, "cuda")}
    trial = subprocess.run([str(prefix / "bin/python"), "-c", CUDA_TRIAL], env=variables, capture_output=True)
    if trial.returncode:
        say("a CUDA driver is installed, but Theano can't use it; THEANO_FLAGS=device=cuda shows why")
    return trial.returncode == 0


def choose_device(prefix):
    """The device, and the words that tell the user."""
    asked = callers_device()
    if asked:
        return asked, "from THEANO_FLAGS"
    if cuda_works(prefix):
        return "cuda", "a CUDA card"
    return OPENCL_DEVICE, "OpenCL, since no CUDA card works here"


def main(command):
    if not command or command[0] in ("-h", "--help"):
        say("usage: scripts/in-env COMMAND...  runs COMMAND in the Theano environment")
        sys.exit(0 if command else 2)
    prefix = built_prefix()
    device, reason = choose_device(prefix)
    say(f"device={device} ({reason})")
    try:
        os.execvpe(command[0], command, {**activated(prefix), "THEANO_FLAGS": theano_flags(prefix, device)})
    except OSError as error:
        say(f"can't run {command[0]}: {error.strerror}")
        sys.exit(127)


if __name__ == "__main__":
    main(sys.argv[1:])
