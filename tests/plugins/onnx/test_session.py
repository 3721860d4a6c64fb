"""The runtime, on graphs as someone else might write them."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import qplug
from qplug_onnx.runtime_hooks import qplug_inspect_model, qplug_open_model

CPU = torch.device("cpu")
TOKENS = torch.tensor([[3, 4, 5]])
GRAPH = """<ir_version: 10, opset_import: ["": 21]>
main (int64[b, l] input_ids, int32[b, l] attention_mask, int64[b, l] {third})
=> (float[b, l, {width}] {output}) {{
    rows = Gather(table, input_ids)
    mask = Cast<to=7>(attention_mask)
    sum = Add(mask, {third})
    factor = Cast<to=1>(sum)
    last = Constant<value_ints=[2]>()
    column = Unsqueeze(factor, last)
    {output} = Mul(rows, column)
}}"""


def write_graph(path, width=8, output="last_hidden_state", third="token_type_ids", **saving):
    """Its output is each token's id, times its mask plus its type."""
    model = onnx.parser.parse_model(GRAPH.format(width=width, output=output, third=third))
    table = np.arange(50, dtype="float32")[:, None].repeat(width, 1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, **saving)
    return path


@pytest.fixture(scope="module")
def workload():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    return qplug.Workload(model, (TOKENS,), task="encoder")


@pytest.mark.parametrize("output", ["last_hidden_state", "token_embeddings", "output_0"])
def test_a_session_takes_the_originals_call_and_names_its_outputs_alike(tmp_path, workload, output):
    session = qplug_open_model(write_graph(tmp_path / "any name.onnx", output=output), workload, CPU)
    result = session(TOKENS)
    assert list(result) == ["last_hidden_state"]
    assert result.last_hidden_state[..., 0].tolist() == [[3, 4, 5]]
    pair = {"attention_mask": torch.tensor([[1, 0]] * 2), "token_type_ids": torch.tensor([[1, 0]] * 2)}
    assert session(input_ids=torch.full((2, 2), 7), **pair)[0][..., 0].tolist() == [[14, 0]] * 2


def test_a_folder_gives_its_usual_graph_or_its_only_one(tmp_path, workload):
    with pytest.raises(qplug.UsageError, match=r"has no \.onnx file"):
        qplug_inspect_model(tmp_path)
    only = write_graph(tmp_path / "onnx/a.onnx", save_as_external_data=True, location="a.data")
    assert qplug_open_model(tmp_path, workload, CPU).files == [only, only.with_suffix(".data")]
    write_graph(tmp_path / "onnx/b.onnx")
    with pytest.raises(qplug.UsageError, match=r"holds onnx/a\.onnx, onnx/b\.onnx; name one"):
        qplug_inspect_model(tmp_path)
    write_graph(tmp_path / "onnx/model.onnx", width=16)
    assert qplug_inspect_model(tmp_path).sizes == {"vocab_size": 50, "hidden_size": 16}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 16}, r"another model: its last_hidden_state has the shape \[1, 3, 16\]"),
        ({"third": "position_ids"}, "takes position_ids, but this model's call has input_ids"),
    ],
)
def test_another_models_graph_is_refused(tmp_path, workload, changes, message):
    with pytest.raises(qplug.UsageError, match=message):
        qplug_open_model(write_graph(tmp_path / "model.onnx", **changes), workload, CPU)


def test_damaged_files_are_named(tmp_path):
    path = write_graph(tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    with pytest.raises(qplug.UsageError, match="keeps its weights in weights"):
        qplug_inspect_model(path)
    for content in (path.read_bytes()[:100], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(content)
        with pytest.raises(qplug.UsageError, match="fetch or export it again"):
            qplug_inspect_model(path)


def test_cuda_never_falls_back_to_the_cpu(tmp_path, workload, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(qplug.UsageError, match="onnxruntime-gpu"):
        qplug_open_model(write_graph(tmp_path / "model.onnx"), workload, torch.device("cuda"))
