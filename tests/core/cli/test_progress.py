import functools

from qplug.cli import progress
from qplug.workers.events import Stage


def test_the_time_left_goes_by_the_whole_stage(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", functools.partial(next, iter([0, 10, 3610, 3610 + 3600])))
    pace = progress.Pace()
    stages = [
        Stage("passing", 1, 60),
        Stage("quantizing", 20, 60),
        Stage("quantizing", 21, 60),
        Stage("quantizing", 40, 60),
    ]
    said = [pace.time_left("int4", stage) for stage in stages]
    monkeypatch.undo()
    assert said == ["", "", ", 1 day, 15:00:00 left", ", 2:00:00 left"]
