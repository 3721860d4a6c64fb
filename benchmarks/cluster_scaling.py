"""How much sooner eight variants that mostly wait finish on two Dask workers than on one, on this machine.

python benchmarks/cluster_scaling.py [SECONDS that each variant waits]
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from command_line import MODEL, Project
from dask_cluster import Cluster

TARGET = 1.7
VARIANTS = ",".join(f"waits:min_k={index}" for index in range(8))
BACKEND = """
    import copy, functools, time, qplug

    wait_once = functools.cache(time.sleep)

    @qplug.hookimpl
    def qplug_quantize_layer(layer):
        wait_once({seconds})
        return copy.deepcopy(layer)
"""


def timed_run(project, cluster):
    """The whole command, from its start to its exit."""
    start = time.monotonic()
    done = project.run(f"run --model {MODEL} --backends {VARIANTS} --repeats 2 --cluster {cluster.address}")
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - start


def main(seconds=40):
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as others:
        project = Project(home)
        project.install("backends", "waits", BACKEND.format(seconds=seconds))
        with Cluster(others, project.site) as cluster:
            cluster.add_workers("first")
            one = timed_run(project, cluster)
            cluster.add_workers("second")
            two = timed_run(project, cluster)
    print(f"one worker {one:.0f} s, two workers {two:.0f} s: {one / two:.2f} times sooner (target {TARGET})")
    return one / two >= TARGET


if __name__ == "__main__":
    sys.exit(not main(*map(float, sys.argv[1:])))
