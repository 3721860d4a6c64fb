"""Writes small checkpoints as other tools do, and gives the weights that those tools would decode."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(2, 26).view(2, 12)
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def is_projection(name, weight):
    return (
        weight.ndim == 2
        and ".layers." in name
        and not name.endswith(("gate.weight", "router.weight", "_bias"))
    )


def write_packed(model, folder, settings, pack, wanted=is_projection):
    """Replace weights by what `pack(weight)` gives: tensors by role, and the weight that they stand for.

    Returns the float model of those weights, as transformers loads it.
    """
    model.save_pretrained(folder)
    stored, decoded = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if wanted(name, weight):
            tensors, decoded[name] = pack(weight)
            stored |= {f"{name.removesuffix('.weight')}.{role}": each for role, each in tensors.items()}
        else:
            stored[name] = decoded[name] = weight.clone()
    save_tensors(folder, decoded)
    expected = type(model).from_pretrained(folder, dtype=torch.float32)
    for parameter in expected.parameters():
        parameter.data = parameter.data.clone()
    save_tensors(folder, stored)
    change_config(folder, quantization_config=settings)
    return expected


def save_tensors(folder, tensors):
    copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def change_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_tensors(folder, tensors)


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def words(fields, bits):
    """Make each row one stream of bits, lowest first, in int32 words."""
    stream = (fields.numpy()[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(fields), -1)
    return torch.from_numpy(
        np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)
    )


def random_integers(weight, bits, group, symmetric, act_order=False):
    """Give fields [N, K], zeros and scales [N, groups], each column's group, and the weight."""
    outputs, features = weight.shape
    groups = torch.arange(features) // (features if group == -1 else group)
    # Layers that read one input have one order.
    order = torch.randperm(features, generator=torch.Generator().manual_seed(features))
    groups = groups[order] if act_order else groups
    shape = (outputs, int(groups.max()) + 1)
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    scales = ((torch.rand(shape) + 0.5) * 0.1 / 2**bits).half()
    fields = torch.randint(2**bits, weight.shape)
    return fields, zeros, scales, groups, (fields - zeros[:, groups]) * scales[:, groups].float()


def write_gptq(model, folder, bits=4, group=32, symmetric=True, act_order=False, layout="gptq", **options):
    def pack(weight):
        fields, zeros, scales, groups, decoded = random_integers(weight, bits, group, symmetric, act_order)
        stored_zeros = (zeros - int(layout == "gptq")) % 2**bits
        tensors = {
            "qweight": words(fields, bits).T,
            "qzeros": words(stored_zeros.T, bits),
            "scales": scales.T,
        }
        return tensors | {"g_idx": groups.int()}, decoded

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric}
    return write_packed(
        model, folder, settings | {"desc_act": act_order, "checkpoint_format": layout}, pack, **options
    )


def write_awq(model, folder, group=32):
    def shuffled(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    def pack(weight):
        fields, zeros, scales, _, decoded = random_integers(weight, 4, group, symmetric=False)
        return {"qweight": shuffled(fields), "qzeros": shuffled(zeros), "scales": scales.T}, decoded

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return write_packed(model, folder, settings, pack)


def write_block_fp8(model, folder):
    def pack(weight):
        values = (torch.randn(weight.shape) * 50).to(torch.float8_e4m3fn)
        scales = (torch.rand([-(-size // 128) for size in weight.shape]) + 0.5) / 1000
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
        return {"weight": values, "weight_scale_inv": scales}, values.float() * spread

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return write_packed(model, folder, settings, pack)


def float_weights(model):
    """The state of a model under the names of the float one, with compressed layers decoded."""
    state = {name: each.detach() for name, each in model.named_parameters(remove_duplicate=False)}
    stacks = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, torch.nn.Linear):
            continue
        weight = layer.dequantize() if hasattr(layer, "dequantize") else layer.weight.detach()
        holder, _, inner = name.partition(".experts.")
        if not inner:
            state[f"{name.removesuffix('.rows')}.weight"] = weight
            continue
        is_transposed = getattr(model.get_submodule(f"{holder}.experts"), "is_transposed", True)
        stack = f"{holder}.experts.{inner.partition('.')[2]}"
        stacks.setdefault(stack, []).append(weight.T if is_transposed else weight)
        state.pop(f"{name}.weight", None)
        if layer.bias is not None:
            stacks.setdefault(f"{stack}_bias", []).append(state.pop(f"{name}.bias"))
    return state | {name: torch.stack(each) for name, each in stacks.items()}


def assert_same_weights(model, expected):
    torch.testing.assert_close(
        float_weights(model), float_weights(expected), rtol=0, atol=0, check_dtype=False
    )


def variants_in(model):
    from qplug.layers.label import compressed_layers

    return {label.backend for _, _, label in compressed_layers(model)}


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits
