import pytest

from qplug.cli import WORKER_PROGRAM
from qplug.records import Metric
from qplug.results import LayerCounts, Result
from qplug.run.inspection import Candidate, LoadPlugin, with_references
from qplug.workers import pool
from qplug.workers.events import decode, encode
from qplug.workers.process import Worker


def test_records_survive_the_pipe():
    metrics = {"record": Metric("record", 1.5, samples=(1.0, 2.0)), "items": Metric("items", 3)}
    result = Result("a\nb", "ok", layers=LayerCounts(1, {"é": 2}), metrics=metrics, case={"m": 1})
    line = encode(result)
    assert line.count("\n") == 1
    assert decode(line) == result


def test_only_qplug_records_are_decoded():
    with pytest.raises(ValueError, match="not one of qplug's records"):
        decode('{"record": "builtins:dict", "items": {}}')


def test_a_reference_is_moved_up_in_the_users_spelling_or_added():
    def exporting(name, identity, reference=None):
        return Candidate(name, exports=True, identity=identity, reference=reference)

    plain, fast = exporting("x:bits=16", "16"), exporting("x:bits=16:fast=true", "16 fast")
    given = [
        Candidate("dense"),
        exporting("x:bits=4", "4", plain),
        exporting("x", "16", plain),
        exporting("x:bits=4:fast=true", "4 fast", fast),
    ]
    names = [candidate.name for candidate in with_references(given)]
    assert names == ["dense", "x", "x:bits=16:fast=true", "x:bits=4", "x:bits=4:fast=true"]


def test_no_worker_prepares_while_another_does_its_job(monkeypatch):
    preparation, job = LoadPlugin("qplug.models", "unet"), LoadPlugin("qplug.models", "file")
    at_job_start = []
    real = Worker.start

    def start(worker, started):
        if started is job:
            at_job_start.append([other.ready for other in workers._workers])
        real(worker, started)

    monkeypatch.setattr(Worker, "start", start)
    monkeypatch.setattr(pool, "_wave_size", lambda: 2)
    with pool.WorkerPool(WORKER_PROGRAM, 60, None, lambda name, event: None) as workers:
        workers.expect(dict.fromkeys("abc", preparation))
        assert [workers.run(name, job, lambda event: None) for name in "abc"] == [None] * 3
    assert at_job_start == [[True, True], [True], [True]]


def test_file_names_are_safe_and_distinct():
    workers = pool.WorkerPool(WORKER_PROGRAM, 60, None, lambda name, event: None)
    names = ["a:x=../b", "a:x=..*b", "A:x=../b", "a" * 300, "..", "a:x=../b"]
    slugs = [workers.slug(name) for name in names]
    assert len({slug.lower() for slug in slugs}) == 5
    assert all(0 < len(slug) < 120 and "/" not in slug and not slug.startswith(".") for slug in slugs)
