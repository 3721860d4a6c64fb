"""What the core does for every format: its sizes, its refusals, its model card and its spare tensors."""

import types

import exports
import pytest
import torch
from command_line import Project
from expert_models import todays_model
from language_models import language_model
from pretrained_folders import CHARACTERS, character_tokenizer
from safetensors.torch import load_file

import qplug
from qplug.checkpoint.model_card import describe_calibration, model_card
from qplug.run.quantizing import planner_for

FORMAT = "compressed-tensors"


@pytest.mark.parametrize("variant", ["int3:zero_point=true", "fp8"])
def test_the_predicted_size_is_a_close_upper_bound(tmp_path, variant):
    model = todays_model("Qwen3Moe", hidden_size=256, moe_intermediate_size=256, num_hidden_layers=1)
    planner = planner_for(qplug.Workload(model), FORMAT, torch.device("cpu"), calibrated=False)
    variant = planner.plan(variant)[0]
    predicted = planner.export_bytes(planner.layer_bytes(variant))
    qplug.quantize(model, variant)
    qplug.export(model, tmp_path, FORMAT)
    assert 0.9 * predicted < sum(path.stat().st_size for path in tmp_path.iterdir()) <= predicted


def test_an_export_that_would_stay_mostly_float_is_refused_before_the_work():
    model = todays_model("Mixtral", num_local_experts=16)
    for layer in model.model.layers:
        # No backend takes a stack that has been patched.
        layer.mlp.experts.forward = layer.mlp.experts.forward
    with pytest.raises(qplug.FormatError, match=r"keep 9\d.*% of the bytes to compress as floats.*experts"):
        exports.planned(model, "int4", FORMAT, {})
    assert exports.planned(model, "int4:include=*_proj", FORMAT, {}).startswith("int4:include=*_proj")


def test_tensors_outside_the_state_are_kept_and_caches_are_not(tmp_path):
    model = language_model("llama", num_hidden_layers=1)
    model.model.steering, model.model.norm.history = torch.randn(8), {"first": [torch.randn(2)]}
    model.register_buffer("prior", torch.randn(3), persistent=False)
    qplug.quantize(model, "fp8")
    qplug.export(model, tmp_path, FORMAT)
    tensors = load_file(tmp_path / "model.safetensors")
    added = {
        "model.steering": model.model.steering,
        "model.norm.history.first.0": model.model.norm.history["first"][0],
        "prior": model.prior,
    }
    torch.testing.assert_close({key: tensors[key] for key in added}, added, rtol=0, atol=0)
    assert not any("inv_freq" in key for key in tensors)


@pytest.mark.parametrize(
    ("source", "file", "described"),
    [
        (
            "8 x 64 tokens of /home/ann/texts/mail.txt",
            "/home/ann/texts/mail.txt",
            "8 x 64 tokens of `mail.txt`",
        ),
        ("8 x 64 tokens of [a](b).txt", "[a](b).txt", "8 x 64 tokens"),
        ("Ann's diary in /home/ann", None, "inputs that the user supplied"),
        (None, "unread.txt", "none"),
    ],
)
def test_the_card_tells_of_the_calibration_data_without_its_place(source, file, described):
    assert describe_calibration(source, qplug.Settings(calibration=file)) == described


@pytest.mark.extended
@pytest.mark.parametrize(
    ("variant", "facts"),
    [
        ("int4", ["`int4:group=128", "in 7 layers", "32 tokens of `text.txt`"]),
        ("float:dtype=bfloat16", ["`float`", "data: none"]),
    ],
)
def test_the_command_writes_a_card_and_no_path(tmp_path, variant, facts):
    project, source = Project(tmp_path), tmp_path / "private" / "llama"
    language_model("llama", vocab_size=len(CHARACTERS), num_hidden_layers=1).save_pretrained(source)
    character_tokenizer().save_pretrained(source)
    project.write("private/llama/README.md", "---\nlicense: apache-2.0\n---\nMy notes.\n")
    project.write("private/text.txt", "".join(map(str, range(2000))))
    data = f"--seq-len 32 --calibration {tmp_path}/private/text.txt" if variant == "int4" else ""
    done = project.call(f"quantize --model {source} {data} --backend {variant} --export {FORMAT} --out out")
    assert done.returncode == 0, done.stderr
    card = (tmp_path / "out/README.md").read_text()
    assert all(fact in card for fact in ["`llama`", 'license: "apache-2.0"', "vllm serve", *facts]), card
    assert not any(
        b"private" in path.read_bytes() or b"My notes" in path.read_bytes()
        for path in (tmp_path / "out").iterdir()
    )
    assert load_file(tmp_path / "out/model.safetensors")["lm_head.weight"].dtype == (
        torch.float32 if variant == "int4" else torch.bfloat16
    )


@pytest.mark.parametrize(
    ("header", "licence"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: 'mit' # yes\r\n---\r\n", "mit"),
        (b"---\nlicense:\n- mit\n---\n", "mit"),
        (b"---\nlicense: other\nlicense_name: qwen-research\n---\n", "qwen-research"),
        (b"---\nlicense: /home/ann/terms\n---\nlicense: mit\n\xff", None),
    ],
)
def test_the_licence_is_read_from_the_sources_card(tmp_path, header, licence):
    model = torch.nn.Module()
    model.config = types.SimpleNamespace(name_or_path=str(tmp_path))
    (tmp_path / "README.md").write_bytes(header)
    assert model_card(model, FORMAT, "", None).licence == licence
