"""Measure gpuslab against its targets. Each case runs in a process of its own, on files that it removes."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.simulated_card import WITH_CARD, has_real_card

CASES = {
    "step": "step:against_hand_written",
    "augment": "augment:against_no_crop",
    "table": "tables:against_hand_written",
    "no-card": "step_time:against_resident_and_loops",
    "gzip": "step_time:on_cold_gzip",
    "host-shared": "step_time:against_host_shared",
    "whole": "whole_sets:against_a_loop",
    "save": "saving:against_its_parts",
    "uploads": "footprint:uploads",
    "memory": "footprint:process_memory",
    "estimate": "estimates:against_real_runs",
    "checkpoint": "jobs:checkpoint_cost",
    "log": "jobs:long_logs",
    "convert": "converting:against_h5repack_and_dask",
    "images": "converting:images_against_a_pool",
    "remote": "remote:with_latency",
    "cache": "remote:from_the_cache",
    "cluster": "cluster:start_up",
    "views": "looking:views_and_start",
    "scale": "scale:first_batch_and_memory",
    "draws": "draws:against_plain_epochs",
    "shuffle": "shuffle:against_limit_and_peers",
    "small-rows": "shuffle:small_rows_against_loops",
    "flat": "flat_files:ways_of_reading",
    "windows": "windows:series_and_crops",
    "sparse": "sparse:against_annbatch",
}
WITH_PEERS = {"remote", "cache", "shuffle", "small-rows", "windows", "sparse"}
ON_CUDA = {"step", "augment", "table", "save"}
PEERS_ENVIRONMENT = str(Path(__file__).with_name("peers.yml"))


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("--folder", default="/var/tmp", help="where the files go; it must be on a real disk")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case {', '.join(unknown)}")

    if len(options.cases) != 1:
        for case in options.cases or CASES:
            subprocess.run([sys.executable, "-m", "benchmarks", "--folder", options.folder, case], check=True)
        return
    if options.cases[0] in WITH_PEERS and os.environ.get("GPUSLAB_ENV_FILE") != PEERS_ENVIRONMENT:
        command = ["scripts/in-env", "python", "-m", "benchmarks", *sys.argv[1:]]
        os.execve(command[0], command, {**os.environ, "GPUSLAB_ENV_FILE": PEERS_ENVIRONMENT})
    if options.cases[0] in ON_CUDA and not has_real_card() and "simulated-card" not in os.getenv("LD_LIBRARY_PATH", ""):
        os.execv(WITH_CARD, [WITH_CARD, sys.executable, "-m", "benchmarks", *sys.argv[1:]])
    module, function = CASES[options.cases[0]].split(":")
    with tempfile.TemporaryDirectory(prefix="gpuslab-benchmark-", dir=options.folder) as folder:
        getattr(importlib.import_module(f"benchmarks.{module}"), function)(Path(folder))


if __name__ == "__main__":
    main()
