"""Small models of the families that ComfyUI runs, and a decoding of its files apart from qplug's."""

import json
import warnings

import diffusers
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file

import qplug

# A head of 128 is the narrowest that ComfyUI takes, so that these models' files tell their configurations.
WIDTH = 128
_FLUX = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 64}
_QWEN = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 64}
_WAN = {"num_layers": 2, "num_attention_heads": 1, "text_dim": 64, "ffn_dim": 256}
_SEEING = {**_WAN, "in_channels": 36, "image_dim": 64, "added_kv_proj_dim": WIDTH}
_Z = {"dim": 384, "n_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 64, "n_refiner_layers": 1}
MODELS = {
    "flux-dev": ("FluxTransformer2DModel", {**_FLUX, "pooled_projection_dim": 64, "guidance_embeds": True}),
    "flux-schnell": ("FluxTransformer2DModel", {**_FLUX, "pooled_projection_dim": 64}),
    "flux2-dev": ("Flux2Transformer2DModel", _FLUX),
    "flux2-klein": ("Flux2Transformer2DModel", {**_FLUX, "guidance_embeds": False}),
    "qwen-image": ("QwenImageTransformer2DModel", _QWEN),
    "qwen-image-edit": ("QwenImageTransformer2DModel", {**_QWEN, "zero_cond_t": True}),
    "z-image": ("ZImageTransformer2DModel", _Z),
    "wan": ("WanTransformer3DModel", _WAN),
    "wan-image": ("WanTransformer3DModel", _SEEING),
    "wan-vace": ("WanVACETransformer3DModel", {**_WAN, "num_layers": 4, "vace_layers": [0, 2]}),
}
FIRST_AND_LAST_FRAME = {"pos_embed_seq_len": 8}
REGULAR = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def denoiser(name, **changes):
    """No two norms, biases or tables of modulation are alike, so that a swap of any shows."""
    kind, config = MODELS[name]
    torch.manual_seed(0)
    model = getattr(diffusers, kind)(**config | changes).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        if key.endswith(("pad_token", "pos_embed")):
            parameter.normal_()
        elif parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def output(model, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    config, kind, half = model.config, type(model).__name__, torch.tensor([0.5], dtype=dtype)
    text = noise(1, 5, 64)
    if kind.startswith("ZImage"):
        with torch.no_grad():
            return model([noise(16, 1, 8, 8)], half, [text[0]])[0][0].float()
    call = {"encoder_hidden_states": text, "timestep": half}
    if kind.startswith("Wan"):
        call |= {"hidden_states": noise(1, config.in_channels, 2, 4, 4), "timestep": torch.tensor([500])}
        call |= {"control_hidden_states": noise(1, 96, 2, 4, 4)} if "VACE" in kind else {}
        if config.image_dim:
            call["encoder_hidden_states"] = noise(1, 512, 64)
            call["encoder_hidden_states_image"] = noise(2 if config.pos_embed_seq_len else 1, 4, 64)
    elif kind.startswith("Qwen"):
        call |= {"hidden_states": noise(1, 8, 64), "img_shapes": [[(1, 2, 2), (1, 2, 2)]]}
    else:
        axes = len(config.axes_dims_rope)
        call |= {"img_ids": torch.arange(8.0)[:, None].expand(8, axes), "txt_ids": torch.zeros(5, axes)}
        call |= {
            "hidden_states": noise(1, 8, config.in_channels),
            "guidance": half if config.guidance_embeds else None,
        }
        call |= {"pooled_projections": noise(1, 64)} if axes == 3 else {}
    with torch.no_grad():
        return model(**call)[0].float()


def compressed(model, variant):
    qplug.quantize(model, variant)
    return model


def export(model, path, **options):
    """The small Qwen-Image and Z-Image have widths that ComfyUI does not take."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ComfyUI reads no configuration")
        return qplug.export(model, path, "comfyui", **options)


def weights_of(model):
    """The state of the float model that this one stands for."""
    with torch.device("meta"):
        keys = getattr(model, "own_class", type(model)).from_config(model.config).state_dict()
    owners = {key: (model.get_submodule(key.rpartition(".")[0]), key.rpartition(".")[2]) for key in keys}
    return {key: getattr(*place).clone() for key, place in owners.items()}


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def rotated(rows, size):
    """ComfyUI's matrix is its own inverse. It mixes each base-4 digit of a feature's index in turn."""
    digits = rows.reshape(-1, *[4] * (size.bit_length() // 2))
    for _ in range(digits.ndim - 1):
        digits = (digits @ REGULAR).movedim(-1, 1)
    return digits.reshape(rows.shape)


def decoded_file(path):
    """A file's tensors in ComfyUI's names, with floats for its codes."""
    tensors = load_file(path)
    for layer in [name.removesuffix(".comfy_quant") for name in tensors if name.endswith(".comfy_quant")]:
        scheme = json.loads(bytes(tensors.pop(f"{layer}.comfy_quant")))
        codes, scale = tensors[f"{layer}.weight"], tensors.pop(f"{layer}.weight_scale").float()
        tensors.pop(f"{layer}.input_scale", None)
        if scheme["format"] == "nvfp4":
            codes = _E2M1[torch.stack([codes // 16, codes % 16], 2).flatten(1).long()]
            row, group = torch.arange(len(codes))[:, None], torch.arange(codes.shape[1]) // 16
            tile = row // 128 * (scale.shape[1] // 4) + group // 4
            place = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
            scale = scale.flatten()[place] * tensors.pop(f"{layer}.weight_scale_2")
        weight = codes.float() * scale
        tensors[f"{layer}.weight"] = (
            rotated(weight, scheme["convrot_groupsize"]) if scheme.get("convrot") else weight
        )
    return tensors


def read_by_diffusers(source, model, folder, monkeypatch, **options):
    """Load a file or its tensors with `from_single_file`, whose Flux must be told of a width below 3072."""
    convert = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
    width = getattr(model, "inner_dim", None)
    constants = tuple(width if each == 3072 else each for each in convert.__code__.co_consts)
    monkeypatch.setattr(convert, "__code__", convert.__code__.replace(co_consts=constants))
    model.save_config(folder / "config")
    kind = getattr(model, "own_class", type(model))
    return kind.from_single_file(source, config=str(folder / "config"), **options)
