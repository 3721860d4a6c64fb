import copy
import errno
import itertools
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny_models
import torch
from fake_backends import PlainInt8, install_backend, linear_only
from safetensors.torch import load_file, save_file
from torch import nn

import qplug
from qplug.checkpoint import tensor_files
from qplug.checkpoint.manifest import FileEntry, describe_file, read_manifest, write_manifest
from qplug.variants.recipe import Recipe

TENSORS = "model.safetensors"
INPUT = torch.linspace(-2, 2, 192).view(3, 64)


def quantized_mlp(variant="bnb"):
    model = tiny_models.mlp()
    qplug.quantize(model, variant)
    return model


def output_of(folder):
    return qplug.load(folder, tiny_models.mlp())(INPUT)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def folder(tmp_path):
    qplug.save(quantized_mlp(), tmp_path / "saved")
    return tmp_path / "saved"


def edit_manifest(folder, change):
    document = json.loads((folder / "qplug.json").read_text())
    change(document)
    (folder / "qplug.json").write_text(json.dumps(document))


def reseal(folder, **fields):
    """Make the checksums fit again, as a faulty writer would."""
    manifest = read_manifest(folder)
    files = {name: describe_file(folder / name) for name in manifest.files}
    write_manifest(folder, replace(manifest, **({"files": files} | fields)))


@pytest.mark.parametrize("make", [tiny_models.gpt2, tiny_models.llama, tiny_models.t5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_transformers_models_are_rebuilt_with_equal_outputs(tmp_path, make, dtype):
    model, tokens = make(), torch.randint(1, 50, (2, 9))
    model.generation_config.max_new_tokens = 4
    qplug.quantize(model, "dense")
    qplug.save(model.to(dtype), tmp_path)
    random_state = torch.get_rng_state()
    loaded = qplug.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (type(loaded), loaded.dtype, loaded.training) == (type(model), dtype, False)
    assert torch.equal(loaded(tokens, labels=tokens).logits, model(tokens, labels=tokens).logits)
    assert torch.equal(loaded.generate(tokens), model.generate(tokens))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


def test_loading_never_holds_a_float_weight(tmp_path, monkeypatch):
    model = tiny_models.gpt2()
    qplug.quantize(model, "dense")
    qplug.save(model, tmp_path)
    on_meta = []
    monkeypatch.setattr(
        "qplug.checkpoint.save_and_load.check_fit",
        lambda skeleton, *_: on_meta.extend(parameter.is_meta for parameter in skeleton.parameters()),
    )
    qplug.load(tmp_path)
    assert set(on_meta) == {True}


def test_a_pipeline_is_saved_around_its_denoiser(tmp_path):
    pipeline = tiny_models.ddim_pipeline()
    qplug.quantize(pipeline.unet, "dense")
    qplug.save(pipeline.unet, tmp_path, companions={"pipeline": pipeline})
    assert names_in(tmp_path / "unet") == ["config.json", "diffusion_pytorch_model.safetensors"]
    unet = qplug.load(tmp_path)
    loaded = qplug.load_companions(tmp_path, unet)["pipeline"]
    assert loaded.unet is unet
    assert torch.equal(tiny_models.sample(loaded), tiny_models.sample(pipeline))

    index = json.loads((tmp_path / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"scheduler": ["this", "Scheduler"]}))
    with pytest.warns(UserWarning, match="altered"), pytest.raises(qplug.CheckpointError, match="is not run"):
        qplug.load_companions(tmp_path, unet)

    qplug.save(quantized_mlp(), tmp_path)
    assert names_in(tmp_path) == [TENSORS, "qplug.json"]


def test_a_tokenizer_is_saved_with_the_model(tmp_path):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "small", "model"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    qplug.save(tiny_models.llama(), tmp_path, companions={"tokenizer": tokenizer})
    assert qplug.load_companions(tmp_path, qplug.load(tmp_path))["tokenizer"].encode("model") == [2, 6, 3]
    with pytest.raises(qplug.CheckpointError, match="did you mean 'tokenizer'"):
        qplug.save(tiny_models.llama(), tmp_path, companions={"tokeniser": tokenizer})


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied, self.twin = (nn.Linear(64, 64) for _ in range(4))
        self.again = self.first
        self.twin.weight = self.tied.weight
        table = torch.randn(2, 64)
        self.register_buffer("gain", table[0])
        self.register_buffer("shift", table[1], persistent=False)

    def forward(self, input):
        return self.twin(self.again(self.tied(self.second(self.first(input))))) * self.gain + self.shift


def test_mixed_backends_ties_and_buffers_in_several_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 8000)
    model = Tangled()
    qplug.quantize(model, Recipe({"*": "dense", "second": "bnb:kind=fp4"}), [INPUT])
    qplug.save(model, tmp_path / "first")
    assert len(read_manifest(tmp_path / "first").tensor_files) > 2
    with torch.device("meta"):
        skeleton = Tangled()
    qplug.save(qplug.load(tmp_path / "first", skeleton), tmp_path / "second")
    loaded = qplug.load(tmp_path / "second", Tangled())
    assert torch.equal(loaded(INPUT), model(INPUT))
    assert loaded.again is loaded.first
    assert loaded.twin.weight is loaded.tied.weight
    assert loaded.tied.weight.requires_grad


def test_a_backend_without_a_load_hook_saves_only_if_its_state_dict_is_enough(tmp_path, monkeypatch):
    class Forgetful(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.scale = layer.weight.abs().max().item()
            self.register_buffer("codes", layer.weight / self.scale)

        def forward(self, input):
            return input @ self.codes.T * self.scale

    install_backend(monkeypatch, "plain", quantize_layer=linear_only(PlainInt8))
    install_backend(monkeypatch, "forgetful", quantize_layer=linear_only(Forgetful))
    model = quantized_mlp("plain")
    qplug.save(model, tmp_path)
    with pytest.raises(qplug.CheckpointError, match="needs the hook qplug_load_layer"):
        qplug.save(quantized_mlp("forgetful"), tmp_path)
    assert torch.equal(output_of(tmp_path), model(INPUT))


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def drop_tensor(folder, name):
    save_file(
        {key: value for key, value in load_file(folder / TENSORS).items() if key != name}, folder / "new"
    )
    (folder / "new").replace(folder / TENSORS)
    reseal(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / TENSORS, 1000), "is truncated"),
        (lambda folder: flip_last_byte(folder / TENSORS), "altered after saving"),
        (lambda folder: (folder / TENSORS).unlink(), "cannot read .*safetensors"),
        (lambda folder: os.truncate(folder / "qplug.json", 100), "truncated or damaged"),
        (lambda folder: (folder / "qplug.json").write_text("[]"), "does not describe a model"),
        (lambda folder: (folder / "qplug.json").unlink(), "it has no qplug.json"),
        (shutil.rmtree, "no such folder"),
        (lambda folder: edit_manifest(folder, lambda it: it.update(format_version=3)), "version 3.*newer"),
        (lambda folder: edit_manifest(folder, lambda it: it.pop("ties")), "is damaged"),
        (lambda folder: edit_manifest(folder, lambda it: it["layers"]["0"].update(backend="gone")), "'gone'"),
        (lambda folder: edit_manifest(folder, lambda it: it["layers"]["0"].update(options={})), "altered"),
        (
            lambda folder: edit_manifest(folder, lambda it: it["layers"]["0"]["options"].update(new="1")),
            "has no option 'new'",
        ),
        (lambda folder: reseal(folder, files={"../other": FileEntry(0, "")}), "leaves the folder"),
        (lambda folder: drop_tensor(folder, "0.absmax"), "bnb cannot load the layer '0'"),
        (lambda folder: drop_tensor(folder, "0.bias"), '"bias" is missing'),
        (lambda folder: drop_tensor(folder, "1.weight"), "needs '1.weight'"),
    ],
)
def test_damage_is_named_and_leaves_the_skeleton_as_it_was(folder, damage, message):
    damage(folder)
    skeleton = tiny_models.mlp()
    before = skeleton(INPUT)
    with pytest.raises(qplug.CheckpointError, match=message) as caught:
        qplug.load(folder, skeleton)
    assert "\n" not in str(caught.value)
    assert torch.equal(skeleton(INPUT), before)


def test_indices_out_of_range_are_refused(tmp_path):
    qplug.save(quantized_mlp("bsr:block=16:sparsity=0.5"), tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / TENSORS).items()}
    tensors["0.col_indices"][-1] = 4
    save_file(tensors, tmp_path / TENSORS)
    reseal(tmp_path)
    with pytest.raises(qplug.CheckpointError, match="bsr cannot load the layer '0'"):
        output_of(tmp_path)


def test_a_missing_plugin_is_named_with_its_package(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        install_backend(patch, "plain", quantize_layer=linear_only(PlainInt8))
        qplug.save(quantized_mlp("plain"), tmp_path)
    reseal(tmp_path, backends={"plain": "qplug-plain>=2"})
    with pytest.raises(
        qplug.CheckpointError, match="'plain', which is not installed; install qplug-plain>=2"
    ):
        output_of(tmp_path)


@pytest.mark.parametrize(
    ("skeleton", "message"),
    [
        (lambda: None, "model=skeleton"),
        (lambda: tiny_models.mlp(inputs=32), r"saved with the shape \[48, 64\], but has \[48, 32\]"),
        (lambda: tiny_models.mlp()[:3], "has no layer '3'"),
        (lambda: tiny_models.mlp().append(nn.LayerNorm(16)), r"needs '4.bias' \(and 1 more\)"),
        (quantized_mlp, "already compressed"),
    ],
)
def test_a_wrong_skeleton(folder, skeleton, message):
    with pytest.raises(qplug.CheckpointError, match=message):
        qplug.load(folder, skeleton())


@pytest.mark.parametrize(
    ("library", "name"), [("this", "s"), ("transformers", "pipeline"), ("diffusers", "x.y")]
)
def test_a_file_cannot_name_code_to_run(folder, library, name):
    reseal(folder, model=replace(read_manifest(folder).model, library=library, architecture=name))
    with pytest.raises(qplug.CheckpointError, match=r"cannot build|has no model"):
        qplug.load(folder)


def test_a_reformatted_manifest_still_loads(folder):
    expected = output_of(folder)
    edit_manifest(folder, lambda document: None)
    assert torch.equal(output_of(folder), expected)


@pytest.mark.parametrize("name", ["notes.txt", "qplug.json", ".git"])
def test_a_foreign_folder_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(qplug.CheckpointError, match="will not overwrite"):
        qplug.save(quantized_mlp(), tmp_path)
    with pytest.raises(qplug.CheckpointError, match="it is a file"):
        qplug.save(quantized_mlp(), tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_saving_again_keeps_the_users_files_and_works_in_the_working_directory(folder, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    monkeypatch.chdir(folder)
    model = quantized_mlp("dense")
    qplug.save(model, ".")
    assert torch.equal(output_of("."), model(INPUT))
    assert names_in(folder) == [TENSORS, "notes.txt", "qplug.json"]
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_a_full_disk_leaves_the_earlier_save_and_no_litter(folder, monkeypatch):
    def fill_disk(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = output_of(folder)
    monkeypatch.setattr(tensor_files, "save_file", fill_disk)
    for destination in (folder, folder.with_name("new")):
        with pytest.raises(qplug.CheckpointError, match="No space left"):
            qplug.save(quantized_mlp(), destination)
    assert torch.equal(output_of(folder), expected)
    assert sorted(path.name for path in folder.parent.rglob("*")) == [TENSORS, "qplug.json", "saved"]


def test_a_kill_at_any_step_leaves_one_whole_save(tmp_path, monkeypatch):
    """A copy of the folder just before each call that changes it is what a kill there would leave."""
    old, new = quantized_mlp(), quantized_mlp("dense")
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "FILE_BYTES", 2000)
        qplug.save(old, tmp_path / "live")
    serial = itertools.count()

    def after_a_copy(function):
        def call(*args, **kwargs):
            shutil.copytree(tmp_path / "live", tmp_path / f"killed-{next(serial):03}", symlinks=True)
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        qplug.save(new, tmp_path / "live")
    survivors = []
    for killed in sorted(tmp_path.glob("killed-*")):
        output = output_of(killed)
        survivors += [
            name for name, model in (("old", old), ("new", new)) if torch.equal(output, model(INPUT))
        ]
        qplug.save(new, killed)
        assert names_in(killed) == [TENSORS, "qplug.json"]
    assert len(survivors) == next(serial)
    assert [name for name, _ in itertools.groupby(survivors)] == ["old", "new"]


def test_an_offloaded_model_is_refused(tmp_path):
    with pytest.raises(qplug.CheckpointError, match="save before offloading"):
        qplug.save(copy.deepcopy(quantized_mlp()).to("meta"), tmp_path)


def test_a_pipelines_other_models_come_back_in_its_dtype(tmp_path):
    from diffusers import LDMPipeline, VQModel

    parts = tiny_models.ddim_pipeline().components
    pipeline = LDMPipeline(VQModel(block_out_channels=(8,), norm_num_groups=4).eval(), **parts)
    pipeline.to(torch.bfloat16)
    qplug.quantize(pipeline.unet, "dense")
    qplug.save(pipeline.unet, tmp_path, companions={"pipeline": pipeline})
    loaded = qplug.load_companions(tmp_path, qplug.load(tmp_path))["pipeline"]
    torch.testing.assert_close(loaded.vqvae.state_dict(), pipeline.vqvae.state_dict(), rtol=0, atol=0)

    qplug.quantize(pipeline.vqvae, "dense")
    qplug.save(pipeline.unet, tmp_path, companions={"pipeline": pipeline})
    loaded = qplug.load_companions(tmp_path, qplug.load(tmp_path))["pipeline"]
    torch.testing.assert_close(loaded.vqvae.state_dict(), pipeline.vqvae.state_dict(), rtol=0, atol=0)
