"""Graphs and compiled models must give attention the mask, or the lack of one, that eager calls give it."""

import contextlib
import functools

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

import qplug
from qplug.measure.attention_masks import mask_reads
from qplug.measure.capture import capture
from qplug.run import compressing

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
# Whether each call needs a mask.
CALLS = {"image": False, "text": False, "unpadded": False, "padded": True, "packed": True, "encoder": False}
ATTENTION = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@functools.cache
def model_for(name, device):
    if name == "image":
        model = transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=32, patch_size=8))
    elif name == "encoder":
        model = transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=64))
    else:
        model = transformers.LlamaModel(transformers.LlamaConfig(**SIZES, vocab_size=64, use_cache=False))
    return model.eval().to(device, torch.float32 if device == "cpu" else torch.float16)


def inputs_for(name, device="cpu"):
    if name == "image":
        return {"pixel_values": torch.randn(2, 3, 32, 32).to(device, model_for(name, device).dtype)}
    inputs = {"input_ids": torch.randint(64, (2, 16))}
    if name in ("unpadded", "padded", "encoder"):
        inputs["attention_mask"] = torch.ones(2, 16, dtype=torch.long)
        inputs["attention_mask"][0, 5:9] = name != "padded"
    if name == "packed":
        inputs["position_ids"] = torch.arange(8).repeat(2, 2)
    return {key: tensor.to(device) for key, tensor in inputs.items()}


class Watch(TorchFunctionMode):
    """Notes whether each attention has a mask."""

    def __init__(self):
        self.masked = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is ATTENTION:
            self.masked.append(kwargs["attn_mask"] is not None)
        return func(*args, **kwargs or {})


class NoReads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is not torch.Tensor.__bool__, "a capture cannot read a tensor"
        return func(*args, **kwargs or {})


@pytest.fixture
def as_in_a_capture(monkeypatch):
    @contextlib.contextmanager
    def capturing():
        with monkeypatch.context() as patch, NoReads():
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    return capturing


@pytest.mark.parametrize("name", CALLS)
def test_a_capture_makes_the_eager_choice_without_reading(as_in_a_capture, name):
    model, inputs, functions = model_for(name, "cpu"), inputs_for(name), dict(vars(masking_utils))
    with Watch() as watch:
        expected = model(**inputs)[0]
        with mask_reads() as eager:
            model(**inputs)
        with as_in_a_capture(), mask_reads(eager.answers) as captured:
            output = model(**inputs)[0]
    assert watch.masked == [CALLS[name]] * 3
    assert torch.equal(output, expected)
    assert captured.were_right()
    assert vars(masking_utils) == functions


@pytest.mark.parametrize(
    ("first", "second"), [("unpadded", "padded"), ("padded", "unpadded"), ("text", "packed")]
)
def test_answers_that_do_not_fit_another_batch_are_found_out(as_in_a_capture, first, second):
    model = model_for("text", "cpu")
    with mask_reads() as eager:
        model(**inputs_for(first))
    with as_in_a_capture(), mask_reads(eager.answers) as captured:
        model(**inputs_for(second))
    assert not captured.were_right()


@pytest.mark.parametrize("names", [["image"], ["text", "packed", "unpadded", "padded"]])
def test_a_compiled_model_makes_the_eager_choice(monkeypatch, names):
    masked = []

    def backend(graph, _):
        found = [
            node.kwargs["attn_mask"] is not None for node in graph.graph.nodes if node.target is ATTENTION
        ]
        return lambda *tensors: (masked.extend(found), graph(*tensors))[1]

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    model = model_for(names[0], "cpu")
    compiled = compressing.compiled(model)
    for name in names:
        inputs = inputs_for(name)
        masked.clear()
        torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0])
        # As the device clock calls it. Compiling would void a capture.
        with torch.compiler.set_stance("fail_on_recompile"):
            with mask_reads() as eager:
                compiled(**inputs)
            with mask_reads(eager.answers) as captured:
                compiled(**inputs)
        assert masked == [CALLS[name]] * 3
        assert len(captured.conditions) == len(eager.answers) >= (name != "image")
    torch.compiler.reset()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_the_device_clock_and_graphed_record_the_eager_attention(name):
    model, inputs = model_for(name, "cuda"), inputs_for(name, "cuda")
    expected = model(**inputs)[0]
    with Watch() as watch:
        capture([lambda: model(**inputs)], turns=2)
        output = qplug.graphed(model)(**inputs)[0]
    assert watch.masked == [CALLS[name]] * 6
    assert torch.equal(output, expected)


@pytest.mark.gpu
def test_graphed_keeps_a_graph_for_padded_batches_and_one_for_others():
    model = model_for("text", "cuda")
    twin = qplug.graphed(model)
    for name in ("unpadded", "padded", "padded", "unpadded", "padded"):
        inputs = inputs_for(name, "cuda")
        assert torch.equal(twin(**inputs)[0], model(**inputs)[0])
    assert len(twin.forward.captures) == 2
