"""Each task's figures on a trained model, against its usual pipeline and the metric's own library."""

import shutil

import jiwer
import numpy as np
import pytest
import sacrebleu
import soundfile
import task_data
import torch
import transformers
from PIL import Image, ImageOps
from pretrained_folders import build
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_image
from sklearn.metrics import accuracy_score
from task_data import write_rows
from task_models import figures, ruined, scored

import qplug
from qplug.measure.judge import damage

pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.timeout(900)]
needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")


def checked(workload):
    """The baseline's figures, once a ruined variant was called damaged and `float` was not."""
    baseline, same = scored(workload), ruined(workload.model, 0)
    qplug.quantize(same, "float")
    assert damage(scored(workload, same)) is None
    assert damage(scored(workload, ruined(workload.model, 1.5)))
    return figures(baseline)


def test_a_classifier(tmp_path):
    name, rows = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", task_data.reviews(64)
    rows[0]["label"] = {"positive": "negative", "negative": "positive"}[rows[0]["label"]]
    guesses = transformers.pipeline("text-classification", name)([row["text"] for row in rows])
    expected = accuracy_score([row["label"] for row in rows], [each["label"].lower() for each in guesses])
    assert checked(build(name, data=write_rows(tmp_path / "a.jsonl", rows)))["accuracy"] == expected < 1


def test_a_reranker(tmp_path):
    from sentence_transformers import CrossEncoder

    name, rows = "cross-encoder/ms-marco-MiniLM-L6-v2", task_data.ranked_pairs(40)
    logits = CrossEncoder(name).predict([(row["text"], row["text_pair"]) for row in rows])
    expected = accuracy_score([row["label"] for row in rows], logits > 0)
    assert checked(build(name, data=write_rows(tmp_path / "a.jsonl", rows)))["accuracy"] == expected


def test_an_embedding_model(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import evaluation

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, pairs, rows = SentenceTransformer(name), task_data.sentence_pairs(100), task_data.queries(40)
    expected = evaluation.EmbeddingSimilarityEvaluator(*([row[key] for row in pairs] for key in pairs[0]))(
        model
    )
    found = checked(build(name, data=write_rows(tmp_path / "pairs.jsonl", pairs)))
    assert found["spearman"] == pytest.approx(expected["spearman_cosine"], abs=1e-4)

    # A query without its topic has ten passages that fit as well as its own.
    for row in rows[:10]:
        row["query"] = f"{row['query'][:12]} {len(row['positive'])}"
    queries, corpus = ({str(at): row[key] for at, row in enumerate(rows)} for key in ("query", "positive"))
    expected = evaluation.InformationRetrievalEvaluator(queries, corpus, {at: {at} for at in queries})(model)
    found = checked(build(name, data=write_rows(tmp_path / "queries.jsonl", rows)))
    assert 1 > found["ndcg_at_10"] == pytest.approx(expected["cosine_ndcg@10"])
    checked(build(name, data=write_rows(tmp_path / "texts.jsonl", [*corpus.values()])))


def test_an_encoder_decoder(tmp_path):
    name, rows = "google/flan-t5-small", task_data.translations(12)
    workload = build(name, data=write_rows(tmp_path / "a.jsonl", rows))
    tokenizer = workload.companions["tokenizer"]
    inputs = (tokenizer(row["source"], return_tensors="pt") for row in rows)
    tokens = [workload.model.generate(**each, max_new_tokens=64)[0] for each in inputs]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    expected = sacrebleu.corpus_chrf(texts, [[row["target"] for row in rows]]).score
    assert checked(workload)["chrf"] == pytest.approx(expected)


@needs_espeak
@pytest.mark.parametrize(
    ("name", "options"),
    [("openai/whisper-tiny", {"generate_kwargs": {"num_beams": 1}}), ("facebook/wav2vec2-base-960h", {})],
)
def test_a_speech_model(tmp_path, name, options):
    files = sorted(task_data.write_speech(tmp_path / "speech", 6).glob("*.wav"))
    listen = transformers.pipeline("automatic-speech-recognition", name)
    sounds = (resample_poly(soundfile.read(file, dtype="float32")[0], 16_000, 22_050) for file in files)
    heard = [listen(sound, **options)["text"] for sound in sounds]
    said = [file.with_suffix(".txt").read_text() for file in files]
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    expected = jiwer.wer(plain(said), plain(heard))
    assert checked(build(name, data=tmp_path / "speech"))["wer"] == pytest.approx(expected)


@needs_espeak
def test_whisper_hears_all_of_a_long_sound_and_is_calibrated_on_its_own_words(tmp_path):
    files = sorted(task_data.write_speech(tmp_path / "short", 12).glob("*.wav"))
    (tmp_path / "long").mkdir()
    sound = np.concatenate([soundfile.read(file)[0] for file in files])
    soundfile.write(tmp_path / "long/all.flac", sound, 22_050)
    workload = build(
        "openai/whisper-tiny", data=tmp_path / "long", calibration=tmp_path / "short", calibration_samples=1
    )
    (text,) = workload.examples.answer(workload.model, workload.evaluation[0])
    last = files[-1].with_suffix(".txt").read_text().split()[-1].strip(".")
    assert len(sound) > 33 * 22_050 and last.lower() in text.lower()[-20:]
    with torch.no_grad():
        calibration = workload.calibration()
    read = workload.companions["processor"].decode(calibration.batches[0]["decoder_input_ids"][0])
    assert read.startswith("<|startoftranscript|><|en|><|transcribe|><|notimestamps|> ")
    assert qplug.quantize(workload.model, "dense", calibration=calibration).quantized


def test_a_detector(tmp_path):
    (tmp_path / "photos").mkdir()
    photo = Image.fromarray(load_sample_image("china.jpg")).crop((130, 200, 640, 427))
    for name, image in {"a.png": photo, "b.png": ImageOps.mirror(photo)}.items():
        image.save(tmp_path / "photos" / name)
    workload = build("facebook/detr-resnet-50", data=tmp_path / "photos")
    assert workload.warnings == ()
    processor = workload.companions["processor"]
    expected = transformers.pipeline("object-detection", workload.model, image_processor=processor)(photo)
    with torch.no_grad():
        (boxes,) = workload.examples.answer(workload.model, workload.evaluation[0])
    confident = boxes[boxes[:, 4] > 0.5]
    assert confident[:, 4].tolist() == pytest.approx([each["score"] for each in expected])
    assert expected
    checked(workload)

    qplug.save(workload.model, tmp_path / "saved", companions=workload.companions)
    again = build(tmp_path / "saved", data=tmp_path / "photos")
    with torch.no_grad():
        assert torch.equal(again.examples.answer(again.model, again.evaluation[0])[0], boxes)
