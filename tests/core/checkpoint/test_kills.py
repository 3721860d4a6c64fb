"""A kill at any file operation of any way of writing leaves the old folder or the new one, and a retry works.

A kill leaves the files as they are at that moment. So one write, with a copy at each step, gives all.
"""

import contextlib
import copy
import errno
import itertools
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
from pretrained_folders import character_tokenizer
from small_transformers import TOKENS

import qplug
from qplug.checkpoint.export_folder import check_empty, write_export
from qplug.checkpoint.folder import TUNING_JOURNAL, check_destination
from qplug.checkpoint.save_and_load import check_saveable
from qplug.checkpoint.switching import SWITCH

pytestmark = pytest.mark.filterwarnings("ignore:.*no smaller")
OPERATIONS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "os.link", "os.symlink"}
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
            (path, path.lstat().st_ino) for path in home.rglob("*") if ".qplug-writing/" not in str(path)
        )
        if state not in states:
            states[state] = tmp_path / str(len(states))
            shutil.copytree(home, states[state], symlinks=True, copy_function=os.link)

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


@pytest.fixture(params=[True, False], ids=["links", "no links"])
def has_links(request, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "as on FAT")

    if not request.param:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
        # A reader links an interrupted save's files in its temporary folder, which is elsewhere.
        link = Path.symlink_to
        monkeypatch.setattr(
            Path,
            "symlink_to",
            lambda path, *a, **k: (refuse if SWITCH in path.parts else link)(path, *a, **k),
        )
    return request.param


class Texts(dict):
    """A companion that writes a file for each of its items."""

    def save_pretrained(self, folder):
        for name, text in self.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


def readable(folder):
    """What any program finds in the folder."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(name): (folder / name).read_bytes() for name in names if not str(name).startswith(".")}


def distinct(folders):
    """Leave out those that differ from the one before only in which of their files are links."""

    def look(folder):
        return readable(folder), listing(folder), any(path.is_symlink() for path in folder.glob("[!.]*"))

    return [next(alike) for _, alike in itertools.groupby(folders, look)]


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


def test_other_programs_never_find_files_of_two_saves(kills, has_links):
    def save(folder, age):
        names = ["config.json", "tokenizer.json", f"{age}.txt", f"{age}/a.txt", "both/a.txt"]
        qplug.save(models[age], folder, companions={"tokenizer": Texts.fromkeys(names, age)})

    models = {age: tiny_models.mlp() for age in ("old", "new")}
    save(kills.out, "old")
    Texts.fromkeys(["notes.txt", "both/notes.txt"], "mine").save_pretrained(kills.out)
    old, place = readable(kills.out), kills.out.stat().st_ino
    folders = kills(lambda out: save(out, "new"))
    new, whole = readable(kills.out), []
    for folder in folders:
        files = readable(folder)
        assert files["notes.txt"] == files["both/notes.txt"] == b"mine"
        if has_links or "config.json" in files:
            # Only qplug reads the manifest, and it knows where the latest lies.
            compared = {} if has_links else {"qplug.json": None}
            whole.append([old | compared, new | compared].index(files | compared))
        else:
            assert not {b"old", b"new"} <= set(files.values())
        save(folder, "new")
        assert readable(folder) == new and listing(folder) == listing(kills.out)
        assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert whole == sorted(whole) and set(whole) == {0, 1}
    assert kills.out.stat().st_ino == place and "old" not in listing(kills.out)


@pytest.mark.extended
@pytest.mark.parametrize("saver", SAVERS)
def test_a_save_over_another(kills, saver, has_links):
    old, new = models = two_llamas()
    # In several files, so that the new save also has to remove some.
    old.save_pretrained(kills.out, max_shard_size="20KB")
    found = []
    for folder in distinct(kills(lambda out: SAVERS[saver](new, out))):
        found.append(which(qplug.load(folder), models))
        assert which(transformers.AutoModelForCausalLM.from_pretrained(folder), models) == found[-1]
    assert found == sorted(found) and found.count(0) > 2 and found.count(1) > 2


def test_the_tokenizer_is_that_of_the_model(kills):
    def save(folder, model, template):
        tokenizer = character_tokenizer()
        tokenizer.chat_template, tokenizer.model_max_length = template, 7 if template else 9
        qplug.save(model, folder, companions={"tokenizer": tokenizer})

    old, new = two_llamas()
    save(kills.out, old, None)
    seen = set()
    for folder in kills(lambda out: save(out, new, "{{ messages }}")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        config = transformers.AutoConfig.from_pretrained(folder)
        seen.add((config.hidden_act, tokenizer.chat_template, tokenizer.model_max_length))
    assert seen == {("silu", None, 9), ("relu", "{{ messages }}", 7)}


@pytest.mark.parametrize("place", ["new", "empty", "tuning"])
def test_a_first_save(kills, place):
    model, companions = tiny_models.mlp(), {"tokenizer": Texts({"sub/a.txt": "a"})}
    if place != "new":
        kills.out.mkdir()
    if place == "tuning":
        (kills.out / TUNING_JOURNAL).touch()
    for folder in kills(lambda out: qplug.save(model, out, companions=companions)):
        assert readable(folder) in ({}, readable(kills.out))
        assert place != "new" or folder.exists() == qplug.is_saved(folder)
        check_saveable(model, folder, companions)
        qplug.save(model, folder, companions=companions)
        assert {path.name for path in hidden_files(folder)} <= {TUNING_JOURNAL}


def test_a_failure_before_the_switch_leaves_the_earlier_files(tmp_path, monkeypatch):
    def fail_at_the_manifest(path, place):
        if place.name == "qplug.json" and path.is_symlink():
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, place)

    qplug.save(tiny_models.mlp(), tmp_path)
    before, replace = readable(tmp_path), Path.replace
    monkeypatch.setattr(Path, "replace", fail_at_the_manifest)
    with pytest.raises(qplug.CheckpointError, match="No space"):
        qplug.save(tiny_models.mlp(), tmp_path, companions={"tokenizer": Texts({"a/b.txt": "b"})})
    assert readable(tmp_path) == before and listing(tmp_path) == sorted(before)
    assert not any(path.is_symlink() for path in tmp_path.iterdir())


def test_a_folder_that_appears_during_a_save_keeps_its_files(tmp_path):
    class Meanwhile:
        def save_pretrained(self, _):
            Texts({"out/notes.txt": "mine"}).save_pretrained(tmp_path)

    with pytest.raises(qplug.CheckpointError, match="is not empty"):
        qplug.save(tiny_models.mlp(), tmp_path / "out", companions={"tokenizer": Meanwhile()})
    assert readable(tmp_path) == {"out/notes.txt": b"mine"} and listing(tmp_path) == ["out"]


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
    folders = distinct(kills(lambda out: save(new, out)))
    found = [
        which(diffusers.DiffusionPipeline.from_pretrained(str(each)), pipelines, traits) for each in folders
    ]
    assert found == sorted(found) and set(found) == {0, 1}


def write_files(folder, names=EXPORTED):
    for name in names:
        (folder / name).write_text(name)


@pytest.mark.parametrize("place", ["new", "empty", "working directory"])
def test_an_export(kills, monkeypatch, place, has_links):
    if place != "new":
        kills.out.mkdir(mode=0o750)
    if place == "working directory":
        monkeypatch.chdir(kills.out)
    folders = kills(lambda out: write_export(out, write_files))
    for folder in folders[:-1]:
        visible = sorted(readable(folder))
        # Without links, a folder that cannot be replaced may show a part, which no library takes for a model.
        may_show_a_part = place == "working directory" and not has_links
        assert visible in ([], EXPORTED) or (may_show_a_part and "config.json" not in visible)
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
    def make_and_save(_):
        (tmp_path / "out").mkdir()
        qplug.save(model, tmp_path / "out")

    model = two_llamas()[0]
    with pytest.raises(qplug.UsageError, match="is not empty"):
        write_export(tmp_path / "out", make_and_save)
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
