"""Running the checkout's programs."""

import os
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd=CHECKOUT, **variables):
    variables = {**os.environ, "THEANO_GPU_IS_ALREADY_ACTIVE": "", **variables}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
