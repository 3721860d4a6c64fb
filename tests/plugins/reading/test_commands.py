"""A model that was read runs, converts and is compressed further, by the commands and in Python."""

import json

import exports
import pytest
import torch
from command_line import Project, rows, values
from expert_models import todays_model
from gguf_models import gguf_model
from packed_checkpoints import (
    TOKENS,
    assert_same_weights,
    change_config,
    float_weights,
    logits,
    variants_in,
    write_awq,
    write_gptq,
)

import qplug

pytest.importorskip("gguf")
DOWN = "model.layers.1.self_attn.o_proj"
EXPERT = "model.layers.1.mlp.experts.1.gate_up_proj"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def gptq_folder(folder, family="qwen3_moe", **scheme):
    expected = write_gptq(gguf_model(family), folder, **scheme)
    exports.tokenizer("qwen2").save_pretrained(folder)
    return expected


def succeeds(project, line):
    done = project.call(f"{line} --format json")
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_gptq_becomes_gguf_and_then_compressed_tensors_with_no_rounding(project):
    expected = gptq_folder(project.folder / "gptq")
    succeeds(project, "quantize --model gptq --export gguf --out model.gguf")
    done = succeeds(
        project, "quantize --model model.gguf --dtype float32 --export compressed-tensors --out served"
    )
    assert list(rows(done.stdout)) == ["as it is"]
    assert "qplug.read" not in (project.folder / "served" / "README.md").read_text()
    assert_same_weights(served := qplug.load(project.folder / "served"), expected)
    assert variants_in(served) == {"int4"}
    tokenizer = qplug.load_companions(project.folder / "served", served)["tokenizer"]
    assert tokenizer.encode(exports.TEXT) == exports.tokenizer("qwen2").encode(exports.TEXT)


@pytest.mark.extended
def test_a_float_export_decodes_the_codes(project):
    expected = gptq_folder(project.folder / "gptq", act_order=True, wanted=lambda name, each: "_proj" in name)
    done = project.call("quantize --model gptq --export gguf --out model.gguf")
    assert done.returncode and "act-order" in done.stdout + done.stderr
    succeeds(project, "quantize --model gptq --backend float --export gguf --out model.gguf")
    model = qplug.load(project.folder / "model.gguf")
    assert not variants_in(model)
    torch.testing.assert_close(
        float_weights(model), float_weights(expected), rtol=2**-10, atol=1e-7, check_dtype=False
    )


@pytest.mark.slow
def test_run_shows_the_true_bytes_and_a_smaller_variant(project):
    gptq_folder(project.folder / "gptq", bits=8)
    done = succeeds(project, "run --model gptq --backends int3:method=nearest --repeats 1 --seq-len 16")
    baseline, smaller = (values(row) for row in rows(done.stdout).values())
    assert (baseline["bits_per_weight"], smaller["bits_per_weight"]) == pytest.approx((8.5, 3.2), abs=0.5)
    assert baseline["disk_bytes"] == pytest.approx(
        (project.folder / "gptq/model.safetensors").stat().st_size, rel=0.05
    )
    assert smaller["weight_bytes"] < baseline["weight_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "goal", ["--max-bits 5", "--max-size 700kB --export gguf", "--max-kl 10 --objective size"]
)
def test_tune_starts_from_codes(project, goal):
    gptq_folder(project.folder / "gptq", "qwen3", bits=8)
    (project.folder / "text.txt").write_text(exports.TEXT * 20)
    (project.folder / "other.txt").write_text(exports.TEXT[::-1] * 20)
    flags = (
        "--data text.txt --calibration other.txt --calibration-samples 4 --seq-len 32"
        + " --repeats 1" * ("kl" in goal)
    )
    done = succeeds(project, f"tune --model gptq --backends int4,int6 {goal} {flags} --out tuned")
    assert ("decoded weights" in done.stdout) == ("kl" not in goal)
    assert variants_in(qplug.load(project.folder / "tuned")) <= {
        "int4",
        "int6",
        "int8-weights",
    }


@pytest.mark.parametrize(
    "variant",
    [
        "int3",
        pytest.param("int8", marks=pytest.mark.extended),
        pytest.param("int4:recover=2", marks=pytest.mark.slow),
    ],
)
def test_a_variant_of_codes_is_that_of_the_weights_that_they_stand_for(tmp_path, variant):
    expected = gptq_folder(tmp_path / "theirs", bits=8, act_order=True)
    qplug.save(qplug.load(tmp_path / "theirs"), tmp_path / "ours")
    model, batches = qplug.load(tmp_path / "ours"), [torch.randint(400, (8, 64))]
    summaries = [qplug.quantize(each, variant, batches) for each in (model, expected)]
    assert summaries[0].quantized == summaries[1].quantized and EXPERT in summaries[0].quantized
    assert not hasattr(model.get_submodule(DOWN), "input_order")
    first = "model.layers.0.self_attn.q_proj"
    if "recover" not in variant:
        assert torch.equal(
            model.get_submodule(first).dequantize(), expected.get_submodule(first).dequantize()
        )
    assert (logits(model) - logits(expected)).norm() < 0.5 * logits(expected).norm()
    with pytest.warns(UserWarning, match="already quantized"):
        qplug.quantize(model, "int2")


def test_codes_that_are_in_the_variant_already_stay(tmp_path):
    gptq_folder(tmp_path, "qwen3")
    with pytest.warns(UserWarning, match="already quantized"):
        assert not qplug.quantize(qplug.load(tmp_path), "int4:group=32").quantized


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scheme", ["awq with experts", "act-order"])
def test_the_decode_loop_writes_what_generate_does(tmp_path, device, scheme):
    if scheme == "act-order":
        expected = write_gptq(gguf_model("qwen3"), tmp_path, act_order=True)
    else:
        expected = write_awq(gguf_model("qwen3_moe"), tmp_path)
    model = qplug.load(tmp_path, device=device, dtype=torch.float16 if device == "cuda" else None)
    assert (logits(model).cpu() - logits(expected)).norm(dim=-1).median() < 0.02 * logits(expected).norm(
        dim=-1
    ).median()
    prompt = TOKENS[:1].to(device)
    tokens = qplug.graphed(model).generate(prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    with torch.no_grad():
        scores = model(tokens[:, :-1]).logits[0, -6:].float()
    # Each token is the likeliest, or as good as tied with it.
    assert (scores.amax(-1) - scores.gather(-1, tokens[0, -6:, None])[:, 0]).max() < 0.05
    assert device == "cpu" or "reference" not in model.get_submodule(DOWN).qplug_implementation


def test_a_wrong_call_is_one_line(project):
    gptq_folder(project.folder / "gptq", "qwen3")
    gguf_model("qwen3").save_pretrained(project.folder / "float")
    (project.folder / "short.gguf").write_bytes(b"GGUF\3\0\0\0")
    change_config(project.folder / "gptq", quantization_config={"quant_method": "squeeze"})
    for model, words in {
        "gptq": "quantized as 'squeeze', which no installed plugin reads",
        "float": "give either --backend",
        "short.gguf": "ends within its header",
        "absent.gguf": "there is no file absent.gguf",
    }.items():
        done = project.call(f"quantize --model {model} --out saved")
        assert done.returncode == 2 and words in " ".join(done.stderr.split())


@pytest.mark.extended
def test_a_plugin_reads_a_format_of_its_own(project):
    gguf_model("qwen3").save_pretrained(project.folder / "float")
    project.install(
        "formats",
        "mine",
        """
        import functools, qplug, transformers
        from safetensors.torch import load_file

        def read(name, tensor):
            return qplug.round_weight(tensor, qplug.KNOWN_FORMATS["Q5_0"]) if "_proj" in name else tensor

        @qplug.hookimpl
        def qplug_read_format(path):
            if path.suffix == ".mine":
                tensors = load_file("float/model.safetensors").items()
                readers = {name: functools.partial(read, name, each) for name, each in tensors}
                return qplug.StoredModel(transformers.AutoConfig.from_pretrained("float"), readers)
        """,
    )
    project.write("model.mine", "")
    succeeds(project, "quantize --model model.mine --out saved")
    assert json.loads((project.folder / "saved/config.json").read_text())["architectures"] == [
        "Qwen3ForCausalLM"
    ]
    assert variants_in(qplug.load(project.folder / "saved")) == {"int5"}


@pytest.mark.parametrize(
    ("family", "variant", "format"),
    [
        pytest.param(*each, marks=pytest.mark.slow)
        for each in [
            ("Llava", "int4:group=32", "compressed-tensors"),
            ("Llama4Text", "int4:group=32", "compressed-tensors"),
            ("gpt_oss", "mxfp4", "compressed-tensors"),
            ("gemma4 with experts", "nvfp4", "compressed-tensors"),
            ("qwen3_5_moe", "fp8", "compressed-tensors"),
            ("mixtral", "dense:smooth=false:rotate=false", "compressed-tensors"),
            ("qwen3_moe", "nvfp4", "gguf"),
            ("granitemoe", "iq4_nl:embeddings=same", "gguf"),
        ]
    ],
)
def test_our_own_exports_come_back(tmp_path, family, variant, format):
    model = todays_model(family) if family[0].isupper() else gguf_model(family)
    qplug.quantize(model, variant + ":exclude=*vision*+*projector*" * (family == "Llava"))
    path = qplug.export(model, tmp_path, format, companions={"tokenizer": exports.tokenizer("qwen2")})
    assert_same_weights(read := qplug.load(path, dtype=torch.float32), model)
    assert variants_in(read) == variants_in(model)


@pytest.mark.slow
def test_a_repository_of_one_gguf_file_runs_and_shrinks(project):
    model = gguf_model("granitemoe")
    qplug.quantize(model, "int8-weights:group=32:embeddings=same")
    qplug.export(model, project.folder / "repo", "gguf", companions={"tokenizer": exports.tokenizer("qwen2")})
    model.config.save_pretrained(project.folder / "repo")
    (project.folder / "text.txt").write_text(exports.TEXT * 4)
    flags = "--calibration text.txt --calibration-samples 4 --seq-len 32"
    succeeds(project, f"quantize --model repo --backend iq4_nl --export gguf {flags} --out small.gguf")
    assert "iq4_nl" in variants_in(qplug.load(project.folder / "small.gguf"))
    done = succeeds(
        project,
        "run --model small.gguf --backends int2:method=nearest --data text.txt --repeats 1 --seq-len 32",
    )
    baseline, smaller = (values(row) for row in rows(done.stdout).values())
    assert smaller["weight_bytes"] < baseline["weight_bytes"] and smaller["kl"] > 0


@pytest.mark.extended
@pytest.mark.parametrize("is_tied", [False, True])
def test_compressed_tensors_gets_the_table_of_a_gguf_decoded(project, is_tied):
    model = gguf_model("qwen3", hidden_size=256, num_hidden_layers=1, tie_word_embeddings=is_tied)
    qplug.quantize(model, "int4:group=32")
    qplug.quantize(model, "q6_k:embeddings=same")
    qplug.export(
        model, project.folder / "a.gguf", "gguf", companions={"tokenizer": exports.tokenizer("qwen2")}
    )
    source = qplug.load(project.folder / "a.gguf")
    with pytest.warns(UserWarning, match="keeps embeddings float"):
        qplug.export(source, project.folder / "same", "compressed-tensors")
    assert variants_in(source) == {"int4", "q6_k"}
    assert_same_weights(served := qplug.load(project.folder / "same"), model)
    assert (served.lm_head.weight is served.model.embed_tokens.weight) == is_tied

    done = succeeds(
        project, "quantize --model a.gguf --backend int3:method=nearest --export compressed-tensors --out b"
    )
    assert "keeps embeddings float" in done.stdout
    assert variants_in(qplug.load(project.folder / "b")) == {"int3"}
