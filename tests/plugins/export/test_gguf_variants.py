"""Which variants a GGUF file takes, what the command makes of them, and how many bytes they come to."""

import weakref

import exports
import pytest
import torch
import transformers
from gguf_models import errors, exported, gguf_model
from llama_cpp_programs import llama_cpp, needs_llama_cpp, their_tokens, widened

import qplug
from qplug.registry import FORMATS, load_plugin
from qplug.run.export_plan import ExportPlanner
from qplug.variants.recipe import Recipe

gguf = pytest.importorskip("gguf")
WIDE = {"hidden_size": 256, "intermediate_size": 256}


def planner(model):
    context = qplug.Context(torch.device("cpu"), model.dtype, calibrated=False)
    companions = {"tokenizer": exports.tokenizer(exports.LLAMA3_WORDS)}
    return ExportPlanner(load_plugin(FORMATS, "gguf"), model, companions, context)


def kinds(path):
    return {
        each.name.removesuffix(".weight"): each.tensor_type.name for each in gguf.GGUFReader(path).tensors
    }


@needs_llama_cpp
@pytest.mark.extended
def test_one_file_holds_every_type_at_the_bytes_that_were_planned(tmp_path):
    lines = {
        "*.0.self_attn.q_proj": ("q2_k", "blk.0.attn_q", "Q2_K"),
        "*.0.self_attn.k_proj": ("q3_k", "blk.0.attn_k", "Q3_K"),
        "*.0.self_attn.v_proj": ("q5_k", "blk.0.attn_v", "Q5_K"),
        "*.0.self_attn.o_proj": ("iq4_xs", "blk.0.attn_output", "IQ4_XS"),
        "*.0.mlp.*.gate_up_proj": ("q4_k", "blk.0.ffn_up_exps", "Q4_K"),
        "*.0.mlp.*.down_proj": ("mxfp4", "blk.0.ffn_down_exps", "MXFP4"),
        "*.1.self_attn.q_proj": ("int4:group=32:minimums=true", "blk.1.attn_q", "Q4_1"),
        "*.1.self_attn.k_proj": ("int5:group=32:minimums=true", "blk.1.attn_k", "Q5_1"),
        "*.1.self_attn.v_proj": ("int8-weights:group=row", "blk.1.attn_v", "Q8_0"),
        "*.1.self_attn.o_proj": ("int4:zero_point=true", "blk.1.attn_output", "Q5_0"),
        "*.1.mlp.*.gate_up_proj": ("nvfp4", "blk.1.ffn_gate_exps", "NVFP4"),
        "*.1.mlp.*.down_proj": ("int4", "blk.1.ffn_down_exps", "Q4_0"),
        "*.embed_tokens": ("iq4_nl:embeddings=same", "token_embd", "IQ4_NL"),
        "lm_head": ("q6_k:embeddings=same", "output", "Q6_K"),
    }
    model, recipe = (
        gguf_model("mixtral", **WIDE),
        Recipe({glob: f"{line[0]}:kernel=reference" for glob, line in lines.items()}),
    )
    plan = planner(model)
    most = plan.export_bytes(plan.layer_bytes(recipe))
    with pytest.warns(UserWarning, match="4-bit codes only as Q5_0"):
        path = exported(model, tmp_path, recipe)
    assert kinds(path).items() >= {name: kind for _, name, kind in lines.values()}.items()
    assert 0 <= most - sum(each.stat().st_size for each in tmp_path.iterdir()) < 10_000
    assert errors(model, path).median() < 0.06
    assert errors(model, widened(path)).max() < 0.005


@pytest.mark.parametrize(
    ("family", "changes", "variant", "expected"),
    [
        ("granitemoe", WIDE, "int4", {"token_embd": "Q6_K", "blk.0.ffn_down_exps": "Q4_0"}),
        ("mistral", {}, "q4_k", {"token_embd": "IQ4_NL", "output": "Q8_0"}),
        ("deepseek_v3", {}, "int4", {"blk.0.attn_k_b": "BF16", "blk.0.attn_q_b": "Q4_0"}),
        (
            "qwen3_5",
            WIDE | {"linear_num_value_heads": 16},
            "q5_k",
            {"blk.0.ssm_out": "Q5_0", "blk.0.attn_qkv": "Q5_K"},
        ),
        ("qwen2", {}, "nvfp4", {"blk.0.attn_q": "NVFP4", "blk.0.ffn_up": "IQ4_NL", "token_embd": "IQ4_NL"}),
    ],
)
@pytest.mark.filterwarnings("error:gguf has")
def test_the_commands_defaults_compress_all_that_llama_cpp_runs_exactly(
    tmp_path, family, changes, variant, expected
):
    model = gguf_model(family, **changes)
    path = exported(model, tmp_path, planner(model).plan(variant)[0])
    assert kinds(path).items() >= expected.items()


def test_integers_get_the_types_own_group_unless_another_is_typed():
    plan = planner(gguf_model("mistral")).plan
    assert plan("int4")[0].layers["*"] == "int4:group=32:embeddings=same"
    assert plan("int4:group=64")[0].layers["*"] == "int4:group=64:embeddings=same"
    assert (
        plan("int8-weights:group=16:zero_point=true")[0]
        == "int8-weights:group=32:zero_point=false:embeddings=same"
    )


def test_typed_options_hold_for_the_head_too(tmp_path):
    model = gguf_model("mistral")
    recipe = planner(model).plan("int4:embeddings=false")[0]
    assert (
        kinds(exported(model, tmp_path, recipe)).items() >= {"output": "BF16", "token_embd": "BF16"}.items()
    )


@pytest.mark.parametrize("other", ["int5", "baseline"])
def test_experts_of_one_stack_in_two_types_are_refused(tmp_path, other):
    recipe = Recipe({"*": "int4", "*.experts.2.down_proj": other})
    with pytest.raises(qplug.UsageError, match=r"experts beside .* in one format"):
        exported(gguf_model("mixtral"), tmp_path, recipe)


def test_a_float_model_takes_16_bits_and_names_its_source_and_licence(tmp_path):
    model = gguf_model("mistral")
    model.lm_head.weight.data[0, 0] = 0.1
    model.save_pretrained(source := tmp_path / "harbour")
    (source / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    path = exported(transformers.AutoModelForCausalLM.from_pretrained(source), tmp_path / "out", "float")
    assert (path.name, kinds(path)["output"]) == ("harbour-F16.gguf", "F16")
    fields = {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}
    assert (fields["general.base_model.0.name"], fields["general.license"]) == ("harbour", "apache-2.0")
    assert str(tmp_path) not in str(fields)


def test_the_writer_holds_few_unpacked_layers_at_a_time(tmp_path, monkeypatch):
    from qplug.checkpoint import exporting
    from qplug_export.gguf import file as gguf_file

    alive, counts, unpack = weakref.WeakValueDictionary(), [], exporting.codes_of

    def watched(name, *layer):
        counts.append(len(alive))
        codes = unpack(name, *layer)
        alive[len(counts)] = codes.values
        return codes

    model = gguf_model("mixtral")
    whole = exported(model, tmp_path / "whole", "int4").read_bytes()
    monkeypatch.setattr(exporting, "codes_of", watched)
    monkeypatch.setattr(gguf_file, "MAX_PACKED_WEIGHTS", 5000)
    companions = {"tokenizer": exports.tokenizer(exports.LLAMA3_WORDS)}
    assert qplug.export(model, tmp_path / "pieces", "gguf", companions=companions).read_bytes() == whole
    assert len(counts) > 20 and max(counts) <= 2


@needs_llama_cpp
@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_granite_shrinks_to_a_third_and_answers_a_chat(tmp_path, pytestconfig):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer, original = transformers.AutoTokenizer.from_pretrained(name), 2 * model.num_parameters()
    variant = exports.planned(model, "int4:method=nearest", "gguf", {"tokenizer": tokenizer})
    path = exported(model, tmp_path, variant, tokenizer=tokenizer)
    print(f"{path.stat().st_size / original:.3f} of {original} bytes")
    assert path.stat().st_size <= 0.35 * original
    text = pytestconfig.rootpath / "README.md"
    assert their_tokens(path, text) == tokenizer.encode(text.read_text(encoding="utf-8"))
    question = ["-p", "What is the capital of France?", "--single-turn", "--temp", 0, "-n", 10, "-t", 1]
    assert "Paris" in llama_cpp("cli", "-m", path, "-c", 512, *question).stdout
