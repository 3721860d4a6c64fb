"""A kill at any file operation of any way of writing leaves the old folder or the new one, and a retry works.

A kill leaves the files as they are at that moment. So one write, with a copy at each step, gives all.
"""

import contextlib
import copy
import os
import shutil
import sys
import threading
from pathlib import Path

import diffusers
import pytest
import tiny_models
import torch
import transformers
from small_transformers import TOKENS

import qplug
from qplug.checkpoint.export_folder import check_empty, write_export
from qplug.checkpoint.folder import check_destination

pytestmark = pytest.mark.filterwarnings("ignore:.*no smaller")
OPERATIONS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod"}
SAVERS = {"qplug": qplug.save, "library": lambda model, folder: model.save_pretrained(folder)}
LOADERS = {"qplug": qplug.load, "library": lambda path: transformers.AutoModel.from_pretrained(path)}
EXPORTED = ["a.safetensors", "b.safetensors", "config.json"]


@pytest.fixture(scope="module")
def watchers():
    """Each is called before every file operation of this thread. Python cannot remove an audit hook."""
    active, thread = [], threading.get_ident()

    def audit(event, _):
        if active and event in OPERATIONS and threading.get_ident() == thread:
            watcher = active.pop()
            watcher()
            active.append(watcher)

    sys.addaudithook(audit)
    return active


@pytest.fixture
def kills(tmp_path, watchers):
    """Runs `write(home / "out")`, and gives that place as each kill would have left it."""
    home, states = tmp_path / "home", {}
    home.mkdir()

    def keep():
        # Nothing reads what is still being written, so only its presence makes a difference.
        state = frozenset(
            (path, path.stat().st_ino) for path in home.rglob("*") if ".qplug-writing/" not in str(path)
        )
        if state not in states:
            states[state] = shutil.copytree(home, tmp_path / str(len(states)), copy_function=os.link)

    def run(write):
        watchers.append(keep)
        try:
            write(home / "out")
        finally:
            watchers.clear()
        keep()
        return [each / "out" for each in states.values()]

    run.out = home / "out"
    return run


def compressed(model):
    qplug.quantize(model, "fp8")
    return model


def two_llamas():
    """The same shapes, with other weights and another configuration."""
    old = tiny_models.llama()
    config = copy.deepcopy(old.config)
    config.hidden_act = "relu"
    return compressed(old), compressed(type(old)(config).eval())


@torch.no_grad()
def which(loaded, models, run=lambda model: model(TOKENS).logits):
    return [torch.equal(run(loaded), run(model)) for model in models].index(True)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def hidden_files(folder):
    return [*folder.parent.rglob(".*")]


@pytest.mark.parametrize("saver", SAVERS)
def test_a_save_over_another(kills, saver):
    old, new = models = two_llamas()
    # In several files, so that the new save also has to remove some.
    old.save_pretrained(kills.out, max_shard_size="20KB")
    found = []
    for folder in kills(lambda out: SAVERS[saver](new, out)):
        found.append(which(qplug.load(folder), models))
        assert which(transformers.AutoModelForCausalLM.from_pretrained(folder), models) == found[-1]
        SAVERS[saver](new, folder)
        assert listing(folder) == listing(kills.out)
    assert found == sorted(found) and found.count(0) > 2 and found.count(1) > 5


@pytest.mark.parametrize("saver", SAVERS)
def test_a_first_save(kills, saver):
    model = two_llamas()[0]
    for folder in kills(lambda out: SAVERS[saver](model, out)):
        if qplug.is_saved(folder):
            assert which(transformers.AutoModelForCausalLM.from_pretrained(folder), [model]) == 0
        else:
            assert not list(folder.glob("[!.]*"))
        SAVERS[saver](model, folder)
        assert not hidden_files(folder)


@pytest.mark.extended
@pytest.mark.parametrize("saver", SAVERS)
def test_a_pipelines_save(kills, saver):
    def save(pipeline, folder):
        if saver == "library":
            pipeline.save_pretrained(folder)
        else:
            qplug.save(pipeline.unet, folder, companions={"pipeline": pipeline})

    def traits(pipeline):
        weights = pipeline.unet.state_dict().values()
        return sum(each.float().sum() for each in weights) + pipeline.scheduler.betas.sum()

    old, new = pipelines = [tiny_models.ddim_pipeline() for _ in range(2)]
    new.scheduler = diffusers.DDIMScheduler(num_train_timesteps=50)
    for pipeline in pipelines:
        compressed(pipeline.unet)
    save(old, kills.out)
    folders = kills(lambda out: save(new, out))
    found = [
        which(diffusers.DiffusionPipeline.from_pretrained(str(each)), pipelines, traits) for each in folders
    ]
    assert found == sorted(found) and set(found) == {0, 1}


def write_files(folder, names=EXPORTED):
    for name in names:
        (folder / name).write_text(name)


@pytest.mark.parametrize("place", ["new", "empty", "working directory"])
def test_an_export(kills, monkeypatch, place):
    if place != "new":
        kills.out.mkdir(mode=0o750)
    if place == "working directory":
        monkeypatch.chdir(kills.out)
    folders = kills(lambda out: write_export(out, write_files))
    for folder in folders[:-1]:
        visible = sorted(path.name for path in folder.glob("[!.]*"))
        # A folder that cannot be replaced may show a part, which no library takes for a model.
        assert visible in ([], EXPORTED) or (place == "working directory" and "config.json" not in visible)
        if visible != EXPORTED:
            check_empty(folder)
            check_destination(folder)
            assert listing(write_export(folder, write_files)) == EXPORTED
            assert not hidden_files(folder)
    assert listing(Path() if place == "working directory" else kills.out) == EXPORTED
    assert len(folders) > 3 and not hidden_files(kills.out)
    assert place == "new" or kills.out.stat().st_mode & 0o777 == 0o750


def test_an_export_that_is_one_file(kills):
    def export(folder):
        return write_export(folder.with_suffix(".gguf"), lambda each: write_files(each, ["model.gguf"]))

    for folder in kills(export):
        if not folder.with_suffix(".gguf").exists():
            assert export(folder) == folder.with_suffix(".gguf")
            assert not hidden_files(folder)
        assert folder.with_suffix(".gguf").read_text() == "model.gguf"


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_export_is_kept_out(tmp_path, exists):
    def write(staging):
        with pytest.raises(qplug.CheckpointError, match="another save or export is writing"):
            write_export(out, write_files)
        write_files(staging)

    out = tmp_path if exists else tmp_path / "out"
    assert listing(write_export(out, write)) == EXPORTED


def test_a_save_during_an_export_is_not_overwritten(tmp_path):
    model = two_llamas()[0]
    with pytest.raises(qplug.UsageError, match="is not empty"):
        write_export(tmp_path / "out", lambda _: qplug.save(model, tmp_path / "out"))
    assert which(qplug.load(tmp_path / "out"), [model]) == 0


@pytest.mark.parametrize("load", LOADERS)
def test_a_load_that_a_save_overtakes_is_refused(tmp_path, load):
    def save_once(*_):
        with contextlib.suppress(IndexError):
            qplug.save(waiting.pop(), tmp_path)

    old, *waiting = two_llamas()
    qplug.save(old, tmp_path)
    with (
        torch.nn.modules.module.register_module_module_registration_hook(save_once),
        pytest.raises(qplug.CheckpointError, match="saved again while it was being loaded"),
    ):
        LOADERS[load](tmp_path)


def test_a_configuration_of_an_earlier_save_is_refused(tmp_path):
    old, new = two_llamas()
    qplug.save(old, tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    qplug.save(new, tmp_path)
    with pytest.raises(qplug.CheckpointError, match="altered"):
        type(old).from_pretrained(tmp_path, config=config)
