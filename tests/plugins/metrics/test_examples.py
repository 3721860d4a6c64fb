"""Each task's figures, against its usual pipeline and the metric's own library, on tiny random models."""

import copy
import dataclasses
import importlib.util
import json

import jiwer
import numpy as np
import pytest
import sacrebleu
import soundfile
import task_data
import task_models
import torch
import transformers
from command_line import Project, rows
from PIL import Image
from pretrained_folders import build, character_tokenizer, saved, tiny_transformer, write_images
from scipy import stats
from sklearn.metrics import ndcg_score
from sklearn.neighbors import NearestNeighbors
from task_data import write_rows
from task_models import figures, ruined, scored

import qplug
from qplug.measure.judge import damage, deciding_quality
from qplug_metrics import intervals, output_hooks
from qplug_metrics.boxes import score_boxes
from qplug_metrics.findings import most_changed


def check_verdicts(workload, metric, share=2.0):
    """An equal model is never damaged, and a ruined one is. Returns the ruined one and its row."""
    same, subject = scored(workload, copy.deepcopy(workload.model)), ruined(workload.model, share)
    assert [each.name for each in deciding_quality(same)] == [metric]
    assert damage(same) is None and same.changed_inputs == ()
    result = scored(workload, subject)
    assert damage(result) and 0 < len(result.changed_inputs) <= 3
    return subject, result


@torch.no_grad()
def one_by_one(folder, kind, inputs):
    model, tokenizer = kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(*texts, return_tensors="pt"))[0][0] for texts in inputs]


def test_a_classifier_is_scored_on_its_rows_as_if_each_came_alone(tmp_path):
    folder, data = task_models.classifier(tmp_path / "model", "abcde"), task_data.reviews(60)
    logits = one_by_one(
        folder, transformers.AutoModelForSequenceClassification, [[row["text"]] for row in data]
    )
    for index, (row, scores) in enumerate(zip(data, logits, strict=True)):
        best = (int(scores.argmax()) + (index < 6)) % 5
        row["label"] = best if index % 2 else "ABCDE"[best]
    workload = build(folder, data=write_rows(tmp_path / "data.jsonl", data))
    assert workload.task == "classifier" and figures(scored(workload))["accuracy"] == pytest.approx(0.9)
    _, result = check_verdicts(workload, "accuracy_change")
    change = result.changed_inputs[0]
    row = next(row for row in data if row["text"] == change.input)
    assert change.baseline[0] == "abcde"[logits[data.index(row)].argmax()] != change.result[0]


@pytest.mark.parametrize("form", ["pairs", "queries", "scores"])
def test_a_reranker_with_one_logit(tmp_path, form):
    folder, pairs = task_models.classifier(tmp_path / "model", ["score"]), task_data.ranked_pairs(12)
    inputs = [(row["text"], row["text_pair"]) for row in pairs]
    logits = torch.cat(one_by_one(folder, transformers.AutoModelForSequenceClassification, inputs))
    name, expected = (
        "accuracy",
        np.mean([(logit > 0) == row["label"] for logit, row in zip(logits, pairs, strict=True)]),
    )
    if form == "queries":
        halves = zip(inputs[::2], inputs[1::2], strict=True)
        pairs = [{"query": query, "positive": good, "negative": [bad]} for (query, good), (_, bad) in halves]
    elif form == "scores":
        pairs = [{"sentence1": a, "sentence2": b, "score": len(b) / 10} for a, b in inputs]
        name, expected = "spearman", stats.spearmanr(logits, [row["score"] for row in pairs]).statistic
    workload = build(folder, data=write_rows(tmp_path / "data.jsonl", pairs))
    assert figures(scored(workload))[name] == pytest.approx(expected)
    assert f"{name}_change" in scored(workload, ruined(workload.model)).metrics


def mean_embeddings(folder, texts):
    states = one_by_one(folder, transformers.AutoModel, [[text] for text in texts])
    return torch.nn.functional.normalize(torch.stack([each.mean(0) for each in states]))


def test_similarity_is_spearmans_correlation_of_the_cosines(tmp_path):
    folder, data = task_models.embedder(tmp_path / "model"), task_data.sentence_pairs(40)
    ones, others = (mean_embeddings(folder, [row[key] for row in data]) for key in ("sentence1", "sentence2"))
    cosines = (ones * others).sum(1)
    for row, cosine in zip(data, cosines + 0.3 * cosines.std() * torch.randn(40), strict=True):
        row["score"] = float(cosine)
    workload = build(folder, data=write_rows(tmp_path / "data.jsonl", data))
    expected = stats.spearmanr(cosines, [row["score"] for row in data]).statistic
    assert figures(scored(workload))["spearman"] == pytest.approx(expected)
    check_verdicts(workload, "spearman_change")


def test_retrieval_searches_every_passage_of_the_file(tmp_path):
    folder, data = task_models.embedder(tmp_path / "model"), task_data.queries(20)
    data[0]["negative"] = "Nothing of the kind."
    passages = [*(row["positive"] for row in data), data[0]["negative"]]
    scores = (
        mean_embeddings(folder, [row["query"] for row in data[:15]]) @ mean_embeddings(folder, passages).T
    )
    workload = build(folder, data=write_rows(tmp_path / "data.jsonl", data), samples=15)
    expected = ndcg_score(np.eye(15, 21), scores, k=10)
    assert workload.details["samples"] == 15 and figures(scored(workload))["ndcg_at_10"] == pytest.approx(
        expected
    )
    after = figures(scored(workload, ruined(workload.model)))
    assert after["ndcg_at_10_change"] == pytest.approx(after["ndcg_at_10"] - expected)


def test_without_labels_an_embedding_model_keeps_the_baselines_neighbours(tmp_path):
    folder, texts = task_models.embedder(tmp_path / "model"), [row["text"] for row in task_data.reviews(40)]
    workload = build(folder, data=write_rows(tmp_path / "data.jsonl", texts + texts[:5]))
    subject, result = check_verdicts(workload, "neighbour_overlap")
    subject.save_pretrained(task_models.embedder(tmp_path / "ruined"))
    near = [
        NearestNeighbors(n_neighbors=10).fit(mean_embeddings(each, texts)).kneighbors(return_distance=False)
        for each in (folder, tmp_path / "ruined")
    ]
    expected = np.mean([len({*a} & {*b}) / 10 for a, b in zip(*near, strict=True)])
    assert figures(result)["neighbour_overlap"] == pytest.approx(expected)
    check = scored(build(folder, data=tmp_path / "data.jsonl", samples=12), subject)
    assert [each.name for each in deciding_quality(check)] == ["cosine"]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("mode", "pools_prompt"),
    [
        ("cls", True),
        ("mean", False),
        ("lasttoken", True),
        (("max", "weightedmean", "mean_sqrt_len_tokens"), True),
    ],
)
def test_pooling_and_prompts_are_those_of_sentence_transformers(tmp_path, mode, pools_prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    pooling = Pooling(32, pooling_mode=mode, include_prompt=pools_prompt)
    first = Transformer(str(task_models.embedder(tmp_path / "bare")), max_seq_length=40)
    modules = [first, pooling, Dense(pooling.get_embedding_dimension(), 8)]
    model = SentenceTransformer(modules=modules, prompts={"query": "Find: ", "document": "This says: "})
    model.save_pretrained(str(tmp_path / "model"), create_model_card=False)
    workload = build(tmp_path / "model", data=write_rows(tmp_path / "data.jsonl", task_data.queries(5)))
    examples = workload.examples
    ours = [each for batch in workload.evaluation for each in examples.answer(workload.model, batch)]
    for row, (text, vector) in enumerate(zip(examples.inputs, ours, strict=True)):
        encode = model.encode_query if row in examples.relevant else model.encode_document
        expected = encode(text, convert_to_tensor=True, normalize_embeddings=True)
        torch.testing.assert_close(vector, expected.clone(), atol=1e-4, rtol=0)


def written(model, tokenizer, texts):
    outputs = (model.generate(**tokenizer(text, return_tensors="pt"))[0] for text in texts)
    return [tokenizer.decode(each, skip_special_tokens=True).strip() for each in outputs]


def test_an_encoder_decoder_really_generates(tmp_path):
    folder, data = task_models.translator(tmp_path / "model"), task_data.translations(8)
    sources, path = [row["source"][29:] for row in data], tmp_path / "data.jsonl"
    workload = build(folder, data=write_rows(path, [{"source": text} for text in sources]))
    subject, result = check_verdicts(workload, "chrf_to_baseline")
    theirs, ours = (
        written(each, workload.companions["tokenizer"], sources) for each in (workload.model, subject)
    )
    assert figures(result)["chrf_to_baseline"] == pytest.approx(sacrebleu.corpus_chrf(ours, [theirs]).score)
    assert figures(result)["output_match"] == np.mean([a == b for a, b in zip(ours, theirs, strict=True)])
    assert workload.details["generates"] and figures(result)["kl"] > 0

    targets = [text[:-2] + "ab" for text in theirs]
    labelled = build(
        folder,
        data=write_rows(path, [{"source": a, "target": b} for a, b in zip(sources, targets, strict=True)]),
    )
    before, after = (sacrebleu.corpus_chrf(each, [targets]).score for each in (theirs, ours))
    assert figures(scored(labelled))["chrf"] == pytest.approx(before)
    assert figures(scored(labelled, subject))["chrf_change"] == pytest.approx(after - before)


def test_an_encoder_decoder_is_calibrated_on_its_own_answers(tmp_path):
    (tmp_path / "rows.txt").write_text("one\nanother\n")
    workload = build(task_models.translator(tmp_path / "model"), calibration=tmp_path / "rows.txt")
    (batch,) = workload.calibration().batches
    own = workload.model.generate(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
    assert torch.equal(batch["decoder_input_ids"], own[:, :-1]) and batch["attention_mask"].sum() == 14


@torch.no_grad()
def test_a_ctc_model_is_scored_by_its_words(tmp_path):
    folder, sounds = (
        task_models.listener(tmp_path / "model"),
        task_models.write_noises(tmp_path / "data", [""] * 4),
    )
    workload = build(folder, data=sounds)
    check_verdicts(workload, "wer_to_baseline")
    processor, heard, said = workload.companions["processor"], [], []
    for file in sorted(sounds.glob("*.wav")):
        inputs = processor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt")
        text = processor.batch_decode(workload.model(**inputs).logits.argmax(-1))[0]
        file.with_suffix(".txt").write_text(f"Well, {text.title()}.\n")
        heard.append(jiwer.RemovePunctuation()(text.lower()))
        said.append(f"well {heard[-1]}")
    assert 0 < figures(scored(build(folder, data=sounds)))["wer"] == pytest.approx(jiwer.wer(said, heard))


def test_a_detector_is_judged_by_its_boxes(tmp_path):
    (tmp_path / "data").mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
    ):
        Image.fromarray(pixels).save(tmp_path / "data" / f"{index}.png")
    workload = build(task_models.detector(tmp_path / "model"), data=tmp_path / "data")
    _, result = check_verdicts(workload, "box_map_to_baseline")
    assert workload.task == "detector" and "top1_agreement" not in result.metrics


def test_boxes_are_matched_and_not_compared_by_position():
    examples = qplug.Examples("boxes", ["a", "b"], None)
    boxes = torch.tensor([[0, 0, 100, 100, 0.9, 1], [200, 0, 300, 100, 0.8, 2], [0, 200, 9, 209, 0.1, 2]])
    (equal,) = score_boxes(examples, [boxes.flip(0), boxes[:0]], [boxes, boxes[:0]])
    # An overlap of 0.78 passes six of the ten thresholds, for one of the two classes.
    narrower = boxes - torch.tensor([[0, 0, 22, 0, 0, 0], [0] * 6, [0] * 6])
    metric, change = score_boxes(examples, [narrower, boxes[:0]], [boxes, boxes[:0]])
    assert (equal.value, metric.value, change.input) == (1, pytest.approx(0.8), "a")
    assert "finds no object" in score_boxes(examples, [boxes] * 2, [boxes[2:]] * 2)[0].reason


def test_the_jackknife_of_a_mean_is_students_interval():
    values = np.random.default_rng(0).normal(size=12)
    metric = intervals.jackknife("m", 12, lambda kept: values[kept].mean(), (-9, 9))
    assert (metric.low, metric.high) == pytest.approx(
        tuple(stats.ttest_1samp(values, 0).confidence_interval())
    )
    alone = intervals.jackknife("m", 1, lambda kept: 0.5, (0, 1))
    assert (alone.low, alone.high, alone.count) == (0, 1, 1)


def test_long_texts_are_shown_where_they_differ():
    (change,) = most_changed([0, 1], lambda row: (str(row), "word " * 60 + "cat", "word " * 60 + "hat", None))
    assert change.input == "1" and change.baseline.startswith("…") and change.result.endswith("word hat")


def test_the_baseline_answers_once_for_all_of_a_runs_workers(tmp_path):
    folder, data = (
        task_models.classifier(tmp_path / "model"),
        write_rows(tmp_path / "a.jsonl", task_data.reviews(9)),
    )
    first, second = (dataclasses.replace(build(folder, data=data), scratch=str(tmp_path)) for _ in range(2))
    scored(first)
    subject, rows_seen = ruined(second.model), []
    second.model.register_forward_hook(lambda module, args, output: rows_seen.append(len(output.logits)))
    assert figures(scored(second, subject)) == figures(scored(first, subject))
    # Only the timed call, which the test's own helper makes.
    assert rows_seen == [1]


def test_a_missing_library_is_named_before_any_work(tmp_path, monkeypatch):
    workload = build(task_models.translator(tmp_path / "model"), data=write_rows(tmp_path / "a.jsonl", ["a"]))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(qplug.UsageError, match=r"needs sacrebleu: pip install 'qplug-quant\[metrics\]'"):
        output_hooks.qplug_check_settings(workload)


def test_a_run_shows_the_inputs_that_changed_in_every_format(tmp_path):
    project = Project(tmp_path)
    task_models.classifier(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", task_data.reviews(40))
    done = project.call(
        "run --model model --data data.jsonl --backends int2:group=32 --repeats 1 --no-reload --out out"
    )
    report = (tmp_path / "out/report.json").read_text()
    change = rows(report)["int2:group=32"]["changed_inputs"][0]
    assert (
        change["expected"] in ("NEGATIVE", "POSITIVE")
        and json.loads(report)["workload"]["task"] == "classifier"
    )
    assert "Inputs whose results changed most" in done.stdout and change["result"] in done.stdout
    assert all(change["input"] in (tmp_path / f"out/report.{kind}").read_text() for kind in ("md", "html"))


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (
            "wer=0.1",
            "has no wer on this data; give --data that has the labels for it, or limit one of cosine",
        ),
        ("neighbour_overlap=1", "has neighbour_overlap=1, so a limit of 1 leaves no room"),
        ("neighbor_overlap=0.9", "did you mean 'neighbour_overlap'?"),
        ("cosine=high", "a plain number"),
        ("neighbour_overlap=0.9", None),
    ],
)
def test_tune_keeps_to_a_limit_on_the_task(tmp_path, limit, message):
    project = Project(tmp_path)
    task_models.embedder(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [row["text"][:30] for row in task_data.reviews(40)])
    flags = "--backends int4:group=32 --objective size --repeats 1 --format json --out out"
    done = project.call(f"tune --model model --data data.jsonl --limit {limit} {flags}")
    if message:
        assert done.returncode == 2 and message in done.stderr
        return
    overlaps = {name: row["metrics"].get("neighbour_overlap") for name, row in rows(done.stdout).items()}
    assert overlaps["int4:group=32"]["value"] < 0.9 <= overlaps["tuned"]["value"]


@pytest.mark.extended
def test_an_export_is_tuned_to_a_limit_on_the_task(tmp_path):
    project = Project(tmp_path)
    task_models.embedder(tmp_path / "model")
    write_rows(tmp_path / "data.jsonl", [row["text"][:30] for row in task_data.reviews(40)])
    flags = "--export onnx --backends int4:group=32,int8-weights:group=32 --format json --out out"
    done = project.call(f"tune --model model --data data.jsonl --limit cosine=0.995 {flags}")
    assert done.returncode == 0, done.stderr
    assert 0.995 <= rows(done.stdout)["tuned"]["metrics"]["cosine"]["value"] < 1


def test_an_embedding_model_is_loaded_without_the_head_that_its_configuration_names(tmp_path):
    model = transformers.BertForMaskedLM(transformers.BertConfig(**task_models.BERT))
    folder = saved(tmp_path / "model", model, character_tokenizer())
    modules = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    workload = build(folder, data=write_rows(tmp_path / "data.jsonl", ["a"]))
    (vector,) = workload.examples.answer(workload.model, workload.evaluation[0])
    first = model.eval().bert(torch.tensor([[1, 14, 2]])).last_hidden_state[0, 0]
    torch.testing.assert_close(vector, first / first.norm())


def test_a_model_that_writes_about_images_is_scored_on_their_captions(tmp_path):
    decoder = transformers.TrOCRConfig(
        vocab_size=105,
        d_model=32,
        decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=32,
        max_position_embeddings=36,
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        tiny_transformer("vit").config, decoder
    )
    images = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    model = transformers.VisionEncoderDecoderModel(config)
    folder = saved(tmp_path / "model", model, transformers.TrOCRProcessor(images, character_tokenizer()))
    (write_images(tmp_path / "data", [0, 255]) / "0.txt").write_text("black")
    workload = build(folder, data=tmp_path / "data")
    assert workload.examples.targets == ["black", None]
    assert {"chrf_change", "output_match"} <= scored(workload, ruined(workload.model)).metrics.keys()
