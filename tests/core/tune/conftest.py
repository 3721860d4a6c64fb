import fragile_model
import pytest

import qplug
from qplug.checkpoint.folder import TUNING_JOURNAL
from qplug.results import Result, Tuning
from qplug.run.jobs import ModelSpec
from qplug.tune.goal import Goal, Limit
from qplug.tune.job import Milestone, Tune
from qplug.tune.search import search as search_in_worker

MODEL = f"{fragile_model.__file__}:build"
SMALL = Goal(Limit("rel_error", 0.01), "size")


@pytest.fixture
def search(tmp_path):
    """Gives the rows by name, the `Tuning`, and the lines of progress."""

    def run(
        variants, goal=SMALL, model=MODEL, device="cpu", dtype=None, listen=lambda event: None, **settings
    ):
        out = tmp_path / "out"
        out.mkdir(exist_ok=True)
        (out / TUNING_JOURNAL).touch()
        dtype = "float16" if device == "cuda" else dtype
        spec = ModelSpec(model, device, dtype, qplug.Settings(**settings), ("file", "hub"))
        events = []
        job = Tune(spec, variants, goal, ("output", "language"), 6, str(out), str(tmp_path))
        search_in_worker(job, lambda event: events.append(event) or listen(event))
        rows = {event.variant: event for event in events if isinstance(event, Result)}
        tuning = next((event for event in events if isinstance(event, Tuning)), None)
        return rows, tuning, [event.text for event in events if isinstance(event, Milestone)]

    return run
