"""Tiny random models for each task, saved with what they need, and a way to score them as a run does."""

import copy
import json
import string

import numpy as np
import soundfile
import torch
import transformers
from pretrained_folders import CHARACTERS, character_tokenizer, saved, tiny_transformer
from tokenizers import processors

from qplug.run.row import Row
from qplug_metrics import output_hooks

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT = SIZES | {"vocab_size": len(CHARACTERS), "max_position_embeddings": 160, "initializer_range": 0.3}


def classifier(folder, labels=("NEGATIVE", "POSITIVE")):
    config = transformers.BertConfig(**BERT, id2label=dict(enumerate(labels)))
    tokenizer = character_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return saved(folder, transformers.BertForSequenceClassification(config), tokenizer)


def embedder(folder):
    return saved(folder, transformers.BertModel(transformers.BertConfig(**BERT)), character_tokenizer())


def translator(folder):
    model = tiny_transformer("t5")
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = 0
    model.generation_config.update(max_new_tokens=8, suppress_tokens=[0, 1, 3])
    return saved(folder, model, character_tokenizer())


def listener(folder):
    """A CTC model."""
    folder.mkdir()
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    return saved(folder, tiny_transformer("wav2vec2"), processor)


def detector(folder):
    config = transformers.YolosConfig(**SIZES, image_size=[32, 32], patch_size=8, num_detection_tokens=6)
    config.initializer_range = 0.4
    processor = transformers.YolosImageProcessorPil(size={"height": 32, "width": 32})
    return saved(folder, transformers.YolosForObjectDetection(config), processor)


def tone(rate, seconds=1.0, pitch=220):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def write_noises(folder, transcripts, seed=0):
    folder.mkdir()
    for index, text in enumerate(transcripts):
        noise = np.random.default_rng([seed, index]).normal(0, 0.1, 16_000 + 4000 * index)
        soundfile.write(folder / f"{index}.wav", noise, 16_000)
        if text:
            (folder / f"{index}.txt").write_text(text)
    return folder


@torch.no_grad()
def ruined(model, share=1.0):
    """A copy whose linear layers have noise of this share of their weights' spread."""
    subject = copy.deepcopy(model)
    for layer in subject.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight += share * layer.weight.std() * torch.randn_like(layer.weight)
    return subject


@torch.no_grad()
def scored(workload, subject=None):
    """The row of `subject`, or else of the baseline, with the figures of its task."""
    row, baseline = Row("subject"), workload.model
    reference = baseline(*workload.args, **workload.kwargs)
    row.add_foreign(output_hooks.qplug_measure(subject or baseline, workload, reference, baseline))
    return row.result()


def figures(result):
    return {name: metric.value for name, metric in result.metrics.items()}
