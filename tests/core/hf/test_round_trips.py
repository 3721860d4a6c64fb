"""`save_pretrained` and `qplug.save` write one format, which `from_pretrained` and `qplug.load` read."""

import copy
import json
import pickle
import subprocess
import sys

import diffusers
import pytest
import tiny_models
import torch
import transformers
from expert_models import todays_model
from fake_backends import PlainInt8, install_backend, linear_only
from language_models import language_model
from pretrained_folders import character_tokenizer, tiny_transformer
from safetensors.torch import load_file, save_file
from small_transformers import small_model
from torch import nn

import qplug
import qplug.hf
from qplug.checkpoint import tensor_files
from qplug.layers.label import compressed_layers

TOKENS = torch.arange(1, 19).view(2, 9)
IMAGES = torch.arange(3 * 8 * 8).mul(0.3).sin().view(1, 3, 8, 8)
SAVERS = {"qplug": qplug.save, "library": lambda model, folder: model.save_pretrained(folder)}
VARIANTS = ["dense", "sparse", "int4", "fp8", "bnb", "spqr", "bsr:block=16", "float", "plain", "named"]

pytestmark = pytest.mark.filterwarnings("ignore:.*no smaller")


class NamedWeight(nn.Module):
    """Its codes go by the name and the shape of the float weight, so a library could take them for it."""

    def __init__(self, layer):
        super().__init__()
        scale = layer.weight.detach().float().abs().amax(1, keepdim=True) / 127
        self.register_buffer("weight", (layer.weight / scale).round().to(torch.int8))
        self.parts = nn.ParameterDict({"scale": nn.Parameter(scale, requires_grad=False)})
        self.bias = layer.bias

    def forward(self, input):
        return nn.functional.linear(input, (self.weight * self.parts["scale"]).to(input.dtype), self.bias)


@pytest.fixture(autouse=True)
def strangers(monkeypatch):
    install_backend(monkeypatch, "plain", quantize_layer=linear_only(PlainInt8))
    install_backend(monkeypatch, "named", quantize_layer=linear_only(NamedWeight))


def compressed(model, variant="dense", calibration=None):
    assert qplug.quantize(model, variant, calibration).quantized
    return model


@torch.no_grad()
def output(model):
    if isinstance(model, diffusers.ModelMixin):
        return model(IMAGES.to(model.dtype), 5).sample
    if model.main_input_name == "pixel_values":
        return model(IMAGES.repeat(1, 1, 2, 2))[0]
    return model(TOKENS, **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}))[0]


def unet():
    return tiny_models.ddim_pipeline().unet


def assert_same_state(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("make", [tiny_models.llama, unet])
def test_every_backend_comes_back_whichever_way_it_went(tmp_path, make, variant):
    model = compressed(make(), variant)
    for name, save in SAVERS.items():
        save(model, tmp_path / name)
        loaded, report = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert_same_state(loaded, model)
        assert torch.equal(output(loaded), output(model))
    assert torch.equal(output(qplug.load(tmp_path / "library")), output(model))


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("kind", ["gpt2", "bert", "albert", "t5", "vit"])
def test_ties_transposed_and_renamed_layers(tmp_path, kind, saver):
    model = compressed(tiny_transformer(kind))
    SAVERS[saver](model, tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(output(loaded), output(model))
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("make", [tiny_models.llama, unet])
def test_shards_and_device_maps(tmp_path, monkeypatch, make):
    model = compressed(make())
    monkeypatch.setattr(diffusers.UNet2DModel, "_no_split_modules", ["ResnetBlock2D"])
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 20_000)
    qplug.save(model, tmp_path / "qplug")
    model.save_pretrained(tmp_path / "library", max_shard_size="20KB")
    spilled = {name: "cpu" for name, _ in model.named_children()} | {
        "model" if make is tiny_models.llama else "mid_block": "disk"
    }
    for name in SAVERS:
        assert len(list((tmp_path / name).glob("*-of-*.safetensors"))) > 1
        for device_map in (None, "auto", spilled):
            loaded = type(model).from_pretrained(
                tmp_path / name, device_map=device_map, offload_folder=tmp_path / "spill"
            )
            torch.testing.assert_close(output(loaded), output(model), rtol=0, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["dense", "int4"])
@torch.no_grad()
def test_a_device_map_over_the_gpu_and_the_cpu(tmp_path, variant):
    model = compressed(language_model("llama", dtype=torch.half), variant)
    model.save_pretrained(tmp_path)
    expected = model.cuda()(TOKENS.cuda()).logits
    rest = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0)
    for device_map in ("cuda", rest | {"model.layers.0": 0, "model.layers.1": "cpu"}):
        loaded = type(model).from_pretrained(tmp_path, device_map=device_map, use_kernels=False)
        assert torch.equal(loaded(TOKENS.cuda()).logits, expected)
    assert not any(tensor.is_cuda for tensor in loaded.model.layers[1].buffers())


@pytest.mark.parametrize("variant", ["dense", "int4", "named"])
@pytest.mark.parametrize("make", [tiny_models.llama, unet])
def test_a_dtype_never_rounds_the_scales(tmp_path, make, variant):
    model = compressed(make(), variant)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    for (_, layer, _), (_, original, _) in zip(*map(compressed_layers, (loaded, model)), strict=True):
        for key, tensor in original.state_dict().items():
            expected = tensor.bfloat16() if key == "bias" else tensor
            torch.testing.assert_close(layer.state_dict()[key], expected, rtol=0, atol=0)
    assert output(loaded).dtype == torch.bfloat16


def test_a_loaded_model_is_cast_copied_compressed_further_and_saved_again(tmp_path):
    model = tiny_models.llama()
    compressed(model.model.layers[0].mlp, "int4")
    model.save_pretrained(tmp_path / "first")
    assert not hasattr(model.config, "quantization_config")
    loaded = type(model).from_pretrained(tmp_path / "first")
    loaded = compressed(pickle.loads(pickle.dumps(copy.deepcopy(loaded).to(torch.bfloat16))))
    for name, save in SAVERS.items():
        save(loaded, tmp_path / name)
        assert_same_state(type(model).from_pretrained(tmp_path / name), loaded)


def test_another_head_takes_the_same_body(tmp_path):
    model = compressed(tiny_transformer("bert"))
    model.save_pretrained(tmp_path / "headed")
    body = transformers.AutoModel.from_pretrained(tmp_path / "headed")
    assert torch.equal(output(body), output(model.bert))
    body.save_pretrained(tmp_path / "bare")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "bare")
    assert torch.equal(output(classifier.bert), output(model.bert))


def test_a_pipeline_with_two_compressed_models(tmp_path):
    vqvae = diffusers.VQModel(block_out_channels=(16,), norm_num_groups=4).eval()
    pipeline = diffusers.LDMPipeline(compressed(vqvae, "int4"), **tiny_models.ddim_pipeline().components)
    compressed(pipeline.unet)
    pipeline.save_pretrained(tmp_path / "library")
    qplug.save(pipeline.unet, tmp_path / "qplug", companions={"pipeline": pipeline})
    for folder in (tmp_path / name for name in SAVERS):
        ours = qplug.load_companions(folder, qplug.load(folder))["pipeline"]
        for loaded in (ours, diffusers.DiffusionPipeline.from_pretrained(folder)):
            assert torch.equal(tiny_models.sample(loaded), tiny_models.sample(pipeline))


def test_the_text_generation_pipeline(tmp_path):
    model, tokenizer = compressed(tiny_transformer("llama"), "int4"), character_tokenizer()
    qplug.save(model, tmp_path, companions={"tokenizer": tokenizer})
    texts = [
        transformers.pipeline("text-generation", device="cpu", **source)(
            "ab", max_new_tokens=6, do_sample=False
        )
        for source in ({"model": str(tmp_path)}, {"model": model, "tokenizer": tokenizer})
    ]
    assert texts[0] == texts[1]


def test_sentence_transformers_keep_their_pooling(tmp_path):
    from pretrained_folders import build
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    for part in (tiny_transformer("bert").bert, character_tokenizer()):
        part.save_pretrained(tmp_path / "body")
    modules = [Transformer(str(tmp_path / "body")), Pooling(32, "cls"), Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save_pretrained(str(tmp_path / "float"))
    expected = compressed(model).encode(["one text"])
    model.save_pretrained(str(tmp_path / "library"))
    qplug.save(model, tmp_path / "qplug")
    workload = build(tmp_path / "float", seq_len=16)
    qplug.save(compressed(workload.model), tmp_path / "command", companions=workload.companions)
    for name in ("library", "qplug", "command"):
        assert (
            SentenceTransformer(str(tmp_path / name), device="cpu").encode(["one text"]) == expected
        ).all()
    skeleton = SentenceTransformer(str(tmp_path / "float"), device="cpu")
    assert (qplug.load(tmp_path / "qplug", skeleton).encode(["one text"]) == expected).all()


def test_a_hub_name_is_downloaded(tmp_path, monkeypatch):
    model = compressed(tiny_models.llama())
    qplug.save(model, tmp_path)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: {"someone/model": tmp_path}[name]
    )
    assert torch.equal(output(qplug.load("someone/model")), output(model))
    with pytest.raises(qplug.CheckpointError, match="out/typo is no folder, and the hub did not give it"):
        qplug.load("out/typo")


def edit_tensors(folder, change):
    (path,) = folder.glob("*model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors, next(key for key in tensors if key.endswith(".input_scale")))
    save_file(tensors, path, metadata={"format": "pt"})


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("make", [tiny_models.llama, unet])
@pytest.mark.parametrize(
    ("edit", "change", "message"),
    [
        (edit_tensors, lambda tensors, key: tensors.pop(key), "input_scale' is missing"),
        (edit_tensors, lambda tensors, key: tensors.update({key: tensors[key][1:]}), "but was saved as"),
        (edit_tensors, lambda tensors, key: tensors.update({key: tensors[key].half()}), "is float16"),
        (edit_config, lambda config: config["groups"][0]["layer"].update(backend="gone"), "not installed"),
        (edit_config, lambda config: config["groups"][0]["names"].pop(), "shape|mismatch"),
        (edit_config, lambda config: config.pop("groups"), "groups is missing"),
        (edit_config, lambda config: config.update(format_version=3), "it is newer"),
    ],
)
def test_damage_raises(tmp_path, make, edit, change, message):
    model = make()
    batch = (torch.randn(8, 3, 8, 8), 5) if make is unet else torch.randint(50, (8, 16))
    compressed(model, "dense", [batch]).save_pretrained(tmp_path)
    # Without its checksums, as `save_pretrained` once wrote it.
    (tmp_path / "qplug.json").unlink()
    edit_config(tmp_path, lambda config: config.pop("files"))
    edit(tmp_path, change)
    with pytest.raises((qplug.CheckpointError, ValueError, RuntimeError), match=message):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("make", [tiny_models.llama, unet])
@pytest.mark.parametrize("damaged", ["*model.safetensors", "config.json", "without a manifest"])
def test_both_ways_of_loading_refuse_the_same_damage(tmp_path, make, saver, damaged):
    SAVERS[saver](model := compressed(make(), "fp8"), tmp_path)
    if damaged == "config.json":
        edit_config(tmp_path, lambda config: config.update(note=1))
    else:
        (path,) = tmp_path.glob("*model.safetensors")
        path.write_bytes(path.read_bytes()[:-64] + bytes(range(64)))
    if damaged == "without a manifest":
        (tmp_path / "qplug.json").unlink()
    for load in (qplug.load, type(model).from_pretrained):
        with pytest.raises(qplug.CheckpointError, match="altered"):
            load(tmp_path)


def test_save_pretrained_replaces_the_model_in_a_folder_and_leaves_all_else(tmp_path):
    model = tiny_models.llama()
    model.save_pretrained(tmp_path)
    character_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "report.json").write_text("mine")
    compressed(model).save_pretrained(tmp_path, max_shard_size="20KB")
    assert not (tmp_path / "model.safetensors").exists() and (tmp_path / "report.json").exists()
    assert qplug.load_companions(tmp_path, model).keys() == {"tokenizer"}
    assert_same_state(qplug.load(tmp_path, tiny_models.llama()), model)
    with pytest.raises(qplug.CheckpointError, match="holds another save"):
        model.save_pretrained(tmp_path, variant="fp16")
    (plain := tiny_models.llama()).save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path), plain)


@pytest.mark.parametrize("size", ["20KB", "1GB"])
def test_a_variant(tmp_path, size):
    model, pipeline = compressed(tiny_models.llama()), tiny_models.ddim_pipeline()
    model.save_pretrained(tmp_path / "model", variant="small", max_shard_size=size)
    assert_same_state(type(model).from_pretrained(tmp_path / "model", variant="small"), model)
    compressed(pipeline.unet)
    pipeline.save_pretrained(tmp_path / "pipeline", variant="fp16", max_shard_size=size)
    loaded = type(pipeline).from_pretrained(tmp_path / "pipeline", variant="fp16")
    assert_same_state(loaded.unet, pipeline.unet)
    assert qplug.load_companions(tmp_path / "pipeline", loaded.unet).keys() == {"pipeline"}


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_of_a_vision_language_save(tmp_path, model_type):
    model = compressed(small_model(model_type), "int4:embeddings=true")
    qplug.save(model, tmp_path)
    text, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and not hasattr(text.model, "visual")
    torch.testing.assert_close(output(text), output(model))
    half = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {each.dtype for each in half.parameters()} == {torch.bfloat16}


def test_a_model_with_no_parameter_left_generates():
    model = compressed(small_model("olmo").bfloat16(), "int4:embeddings=true")
    assert not list(model.parameters()) and (model.dtype, model.device.type) == (torch.bfloat16, "cpu")
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2).shape == (2, 11)


def test_pickled_files_are_refused(tmp_path):
    with pytest.raises(qplug.CheckpointError, match="safetensors only"):
        compressed(unet()).save_pretrained(tmp_path, safe_serialization=False)
    assert not list(tmp_path.iterdir())


NEW_PROCESS = """
import pathlib, sys
import diffusers, pytest, transformers

def load(folder):
    library = diffusers if folder.name.startswith("unet") else transformers
    return library.AutoModel.from_pretrained(str(folder))

folders = sorted(pathlib.Path(sys.argv[1]).iterdir())
for folder in folders:
    with pytest.raises((RuntimeError, ValueError), match="mismatch|Unknown quantization type"):
        load(folder)
from qplug import quantize
print(sum("Int8Linear" in str(load(folder)) for folder in folders if "dense" in folder.name))
"""


@pytest.mark.extended
def test_without_the_import_loading_raises(tmp_path):
    for name, save in SAVERS.items():
        save(compressed(unet()), tmp_path / f"unet-dense-{name}")
        for variant in ("dense", "named"):
            save(compressed(tiny_models.llama(), variant), tmp_path / f"llama-{variant}-{name}")
        # Nothing else in these is compressed, so their own guards must do it.
        for family, part in (("Qwen3Moe", "embed"), ("Mixtral", "experts"), ("GptOss", "experts")):
            qplug.quantize(model := todays_model(family), f"int4:embeddings=true:include=*{part}*")
            save(model, tmp_path / f"{family}-{name}")
    done = subprocess.run([sys.executable, "-c", NEW_PROCESS, tmp_path], capture_output=True, text=True)
    assert done.stdout == "4\n", done.stderr


OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("saver", SAVERS)
def test_a_models_own_code_goes_with_it(tmp_path, monkeypatch, saver):
    from pretrained_folders import build

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    tiny_models.llama().save_pretrained(source := tmp_path / "float")
    (source / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    own = {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | own))
    model = compressed(transformers.AutoModelForCausalLM.from_pretrained(source, trust_remote_code=True))
    SAVERS[saver](model, tmp_path / "out")
    assert (tmp_path / "out/own.py").exists()
    assert torch.equal(
        output(build(tmp_path / "out", trust_remote_code=True, seq_len=16).model), output(model)
    )
