import copy

import pytest
import torch
import transformers
from pretrained_folders import build, saved, tiny_transformer, write_images
from torch import nn
from torch.distributions import Categorical, kl_divergence

import qplug
from qplug_metrics import intervals, output_hooks


@torch.no_grad()
def measure(subject, workload):
    reference = workload.model(*workload.args, **workload.kwargs)
    metrics = output_hooks.qplug_measure(subject, workload, reference, workload.model)
    return {metric.name: metric for metric in metrics if isinstance(metric, qplug.Metric)}


@torch.no_grad()
def disturbed(model, share=0.3):
    subject = copy.deepcopy(model)
    for weight in subject.parameters():
        weight.mul_(1 + share * torch.randn_like(weight))
    return subject


def test_a_classifiers_figures_match_their_definitions():
    model, inputs, labels = nn.Linear(8, 5), torch.randn(60, 8), torch.randint(-1, 5, (60,))
    subject = disturbed(model)
    workload = qplug.Workload(
        model, (inputs,), task="classifier", evaluation=inputs.split(25), labels=labels.split(25)
    )
    metrics, ours, theirs = measure(subject, workload), subject(inputs), model(inputs)
    right = [(each.argmax(1) == labels)[labels >= 0].double().mean().item() for each in (ours, theirs)]
    expected = {
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).double().mean().item(),
        "kl": kl_divergence(Categorical(logits=theirs), Categorical(logits=ours)).mean().item(),
        "accuracy": right[0],
        "accuracy_change": right[0] - right[1],
    }
    assert expected["top1_agreement"] < 1
    assert {name: metrics[name].value for name in expected} == pytest.approx(expected, rel=1e-4)
    assert all(metrics[name].low < metrics[name].value < metrics[name].high for name in expected)
    assert measure(model, workload)["accuracy"].value == pytest.approx(right[1])


def test_labels_must_fit_the_batches():
    model, inputs = nn.Linear(8, 5), torch.randn(6, 8)
    workload = qplug.Workload(
        model, (inputs,), task="classifier", evaluation=[inputs], labels=[torch.zeros(5)]
    )
    with pytest.raises(qplug.UsageError, match="a class for each row"):
        measure(model, workload)


@pytest.mark.parametrize(
    ("task", "rows", "width", "expected"),
    [
        ("classifier", 8, 5, {"kl", "top1_agreement"}),
        ("classifier", 7, 5, set()),
        ("classifier", 8, 1, set()),
        ("vision", 8, 5, set()),
        ("other", 8, 5, set()),
        ("encoder", 8, 5, {"cosine"}),
    ],
)
def test_what_a_timed_call_alone_is_enough_for(task, rows, width, expected):
    model = nn.Linear(8, width)
    metrics = measure(disturbed(model), qplug.Workload(model, (torch.randn(rows, 8),), task=task))
    assert metrics.keys() - {"rel_error", "psnr_db", "nonfinite"} == expected


@pytest.mark.parametrize(("kind", "name"), [("albert", "cosine"), ("bert", "kl")])
def test_padding_does_not_count(kind, name):
    model, tokens = tiny_transformer(kind), torch.randint(4, 99, (3, 12))
    subject, mask = disturbed(model), (torch.arange(12) < 7).expand(3, -1)
    padded, plain = (
        measure(subject, qplug.Workload(model, kwargs=batch, task="encoder", evaluation=[batch]))[name]
        for batch in ({"input_ids": tokens, "attention_mask": mask}, {"input_ids": tokens[:, :7]})
    )
    assert padded.value == pytest.approx(plain.value, rel=1e-3)


def test_cosine_is_between_mean_pooled_embeddings():
    model, batch = tiny_transformer("albert"), {"input_ids": torch.randint(4, 99, (6, 12))}
    subject = disturbed(model)
    cosine = measure(subject, qplug.Workload(model, kwargs=batch, task="encoder"))["cosine"]
    pooled = [each(**batch).last_hidden_state.mean(1) for each in (subject, model)]
    assert cosine.value == pytest.approx(torch.cosine_similarity(*pooled).mean().item(), rel=1e-5)
    assert cosine.low < cosine.value < cosine.high < 1


def test_intervals_have_their_known_values():
    # Wilson's interval for 19 of 24, and for 16 of 16.
    most, every = (intervals.share("s", torch.arange(count) < hits) for hits, count in ((19, 24), (16, 16)))
    assert (most.low, most.high, every.low, every.high) == pytest.approx((0.595, 0.908, 0.806, 1), abs=1e-3)
    _, unchanged = intervals.accuracies(torch.ones(40), torch.ones(40))
    assert (unchanged.low, unchanged.value, unchanged.high) == pytest.approx(
        (-1.96 / 42, 0, 1.96 / 42), abs=1e-4
    )


def test_folders_named_for_labels_are_read_in_turn(tmp_path):
    model = tiny_transformer("vit")
    labels = ["tabby, tabby cat", "Great Dane", "crane, bird", "crane, machine"]
    model.config.id2label = dict(enumerate(labels))
    model = type(model)(model.config)
    folder = saved(
        tmp_path / "model", model, transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    )
    (tmp_path / "data").mkdir()
    for index, name in enumerate(("Tabby_cat", "crane", "great_dane")):
        write_images(tmp_path / "data" / name, range(50 * index, 50 * index + 4))
    workload = build(folder, data=tmp_path / "data", samples=5)
    assert workload.examples.targets == [0, None, 1, 0, None]
    assert "leaves out 1 of the folders" in workload.warnings[0] and "'crane'" in workload.warnings[0]
    guesses = [workload.model(**batch).logits.argmax().item() for batch in workload.evaluation]
    right = (guesses[0] == 0) + (guesses[2] == 1) + (guesses[3] == 0)
    assert measure(workload.model, workload)["accuracy"].value == pytest.approx(right / 3)
    assert build(folder, data=tmp_path / "data" / "crane").examples.targets == ()
