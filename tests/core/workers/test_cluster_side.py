"""What a cluster's workers are given, and what they start their jobs with."""

import os
from pathlib import Path

import pytest
from dask_cluster import Cluster

import qplug
from qplug.run import travel
from qplug.run.jobs import ModelSpec
from qplug.run.travel import model_for

cluster = pytest.importorskip("qplug.workers.cluster")


@pytest.fixture
def send(tmp_path, monkeypatch):
    """Fits a model to a pool whose worker is this process."""
    monkeypatch.chdir(tmp_path)
    pool = cluster.ClusterPool(None, "", {"name": "a", "resources": {"CPU": 1}}, None, None)
    pool.scratch = tmp_path / "worker"
    monkeypatch.setattr(pool, "_call", lambda function, *arguments: function(*arguments))
    return lambda ref, **settings: model_for(pool, ModelSpec(ref, None, None, qplug.Settings(**settings)))


def write(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("words")


def contents(folder):
    return {
        str(file.relative_to(folder)): file.read_text() for file in Path(folder).rglob("*") if file.is_file()
    }


@pytest.fixture
def data(send):
    write("data/a.txt", "data/b.PNG", "data/key.pem", "data/.env", "data/.git/config", "elsewhere/c.csv")
    for name, target in {"again": "../elsewhere", "loop": ".", "more": "../elsewhere"}.items():
        Path("data", name).symlink_to(target)


def test_only_what_qplugs_readers_open_is_sent(send, data):
    sent = contents(send("llama-8b", data="data").settings.data)
    assert sent == dict.fromkeys(["a.txt", "b.PNG", "again/c.csv"], "words") | {"key.pem": ""}


@pytest.mark.parametrize("ref", ["model.py:build", "a-plugins-model"])
def test_code_of_the_users_gets_all_that_is_not_hidden(send, data, ref, monkeypatch):
    if not ref.startswith("model.py"):
        monkeypatch.setattr(travel, "DISTRIBUTION", "another")
    sent = contents(send(ref, data="data").settings.data)
    assert sent == dict.fromkeys(["a.txt", "b.PNG", "key.pem", "again/c.csv", "more/c.csv"], "words")


def test_a_link_that_leads_nowhere_is_refused_as_it_is_here(send, data):
    Path("data/gone.txt").symlink_to("nothing")
    with pytest.raises(qplug.UsageError, match="leads nowhere"):
        send(None, data="data")


def test_a_saved_data_set_travels_with_its_split(send):
    write("saved/dataset_dict.json", "saved/test/data.arrow")
    settings = send(None, data="saved:split=test", calibration="some-org/texts:split=train").settings
    folder, _, option = settings.data.rpartition(":")
    assert "worker" in Path(folder).parts and option == "split=test"
    assert contents(folder) == dict.fromkeys(["dataset_dict.json", "test/data.arrow"], "words")
    assert settings.calibration == "some-org/texts:split=train"


def test_a_package_goes_with_its_linked_folders_and_without_its_hidden_ones(send):
    write("project/parts/.venv/x.py", "project/parts/notes.txt", "project/secrets.py", "elsewhere/net.py")
    Path("project/model.py").write_text("from parts.common.net import build")
    Path("project/parts/common").symlink_to("../../elsewhere")
    Path("project/parts/up").symlink_to("..")
    assert contents(Path(send("project/model.py").ref).parent).keys() == {"model.py", "parts/common/net.py"}


@pytest.mark.extended
@pytest.mark.timeout(300)
def test_a_job_gets_the_users_variables_and_not_the_nannys(tmp_path):
    names = ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"]
    names.append("PYTHONHASHSEED")
    # It stands in for the program of a job, and ends with no answer.
    (tmp_path / "show.py").write_text(f"import os; print([*map(os.getenv, {names})], file=open('seen', 'w'))")
    with (
        Cluster(tmp_path, tmp_path) as started,
        cluster.Client(started.address, set_as_default=False) as client,
    ):
        started.add_workers("a", nanny=True, **dict.fromkeys(names) | {"OPENBLAS_NUM_THREADS": "1"})
        assert list(client.run(os.getenv, "OMP_NUM_THREADS").values()) == ["1"]
        (pool,) = cluster.cluster_pools(client, None, None)
        pool.open("show", 60)
        pool.ask(qplug.Settings())
    assert (tmp_path / "a/seen").read_text() == "[None, None, '1', None, '0']\n"
