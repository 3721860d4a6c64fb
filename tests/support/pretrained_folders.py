"""Tiny transformers and diffusers models with random weights, and a way to build them as `--model` does."""

import string

import torch
from PIL import Image

import qplug
from qplug_models import file_hooks, hub_hooks, transformer_hooks, unet_hooks

CHARACTERS = ["<pad>", "<s>", "</s>", "<unk>", *string.printable, "é"]


def character_tokenizer():
    """One token for each character, between <s> and </s>, so that tests can read windows back."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({token: id for id, token in enumerate(CHARACTERS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def spelled(tokens):
    return "".join(CHARACTERS[token] for token in tokens.flatten().tolist())


def tiny_transformer(kind):
    import transformers as library

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": len(CHARACTERS), "bos_token_id": 1, "eos_token_id": 2}
    short = {"max_position_embeddings": 64, **text}
    name, config = {
        "llama": ("LlamaForCausalLM", sizes | short | {"initializer_range": 0.2}),
        "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, **text}),
        "bert": ("BertForMaskedLM", sizes | short),
        "albert": ("AlbertModel", sizes | short | {"embedding_size": 16}),
        "t5": (
            "T5ForConditionalGeneration",
            {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, **text},
        ),
        "vit": ("ViTForImageClassification", sizes | {"image_size": 16, "patch_size": 8}),
        "wav2vec2": (
            "Wav2Vec2ForCTC",
            sizes | {"conv_dim": (8, 8), "conv_stride": (40, 40), "conv_kernel": (40, 40)},
        ),
    }[kind]
    model_class = getattr(library, name)
    return model_class(model_class.config_class(**config)).eval()


def tiny_pipeline():
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return DDPMPipeline(unet.eval(), DDPMScheduler())


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def output_of(workload):
    with torch.no_grad():
        return workload.model(*workload.args, **workload.kwargs)[0]


def write_images(folder, shades, suffix="png"):
    folder.mkdir()
    for index, shade in enumerate(shades):
        Image.new("RGB", (20, 12), (shade,) * 3).save(folder / f"{index}.{suffix}")
    return folder


def build(ref, *, device="cpu", dtype=torch.float32, **flags):
    """The workload that the built-in model plugins make of `--model ref` and these flags."""
    settings = qplug.Settings(
        **{key: value if isinstance(value, int) else str(value) for key, value in flags.items()}
    )
    for plugin in (file_hooks, unet_hooks, transformer_hooks, hub_hooks):
        if workload := plugin.qplug_build_model(
            str(ref), torch.device(device), dtype, settings.seed, settings
        ):
            break
    return workload
