import random
import string

import pytest
import torch
from pretrained_folders import character_tokenizer, spelled, tiny_transformer

import qplug


def letters(seed, count=200):
    return "".join(random.Random(seed).choices(string.ascii_letters, k=count))


@pytest.fixture
def workload_of(tmp_path):
    """Takes the texts of --data and --calibration, and other flags as they are."""

    def make(kind="llama", **flags):
        for flag in {"data", "calibration"} & flags.keys():
            (tmp_path / flag).write_text(flags[flag], "utf-16" if flag == "calibration" else "utf-8")
            flags[flag] = str(tmp_path / flag)
        return qplug.text_workload(tiny_transformer(kind), character_tokenizer(), qplug.Settings(**flags))

    return make


def texts(batches):
    return [spelled(batch["input_ids"]) for batch in batches]


def test_causal_windows_are_the_first_ones_with_no_special_tokens(workload_of):
    workload = workload_of(data="abcdefghijklmn", calibration="opqrstuvwx", seq_len=4, samples=2, batch=3)
    assert texts(workload.evaluation) == ["abcd", "efgh"]
    assert texts([workload.kwargs]) == ["abcdefghabcd"]
    assert workload.kwargs["use_cache"] is False
    calibration = workload.calibration()
    assert texts(calibration.batches) == ["opqr", "stuv"]
    assert "only 2 of the usual 32" in calibration.warnings[0]


def test_an_encoders_rows_stay_rows_with_their_special_tokens(workload_of):
    workload = workload_of("bert", data="abcdefg\n\nx\n", calibration="no\nyes\n", seq_len=6)
    assert workload.task == "encoder" and "1 of its texts reach the limit of 6" in workload.warnings[0]
    (batch,), (other,) = workload.evaluation, workload.calibration().batches
    assert texts([batch, other]) == ["<s>x</s><pad><pad><pad><s>abcd</s>", "<s>no</s><pad><s>yes</s>"]
    assert batch["attention_mask"].sum(1).tolist() == [3, 6] and other["attention_mask"].sum() == 9


def test_the_timed_call_is_a_row_of_the_median_length_unless_one_is_asked_for(workload_of):
    data = "a\nbcd\nefghijkl\n"
    assert texts([workload_of("bert", data=data, batch=2).kwargs]) == ["<s>bcd</s>" * 2]
    assert texts([workload_of("bert", data=data, seq_len=9).kwargs]) == ["<s>bcdbcdb</s>"]


def test_encoder_decoder_gets_a_shifted_target(workload_of):
    workload = workload_of("t5", data="abc", seq_len=5)
    assert workload.task == "encoder-decoder"
    assert spelled(workload.kwargs["decoder_input_ids"]) == "<pad><s>abc"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data": "x" * 25, "samples": 3}, "has 25 tokens, but 30 are needed .* lower --samples to 2"),
        ({"calibration": "short"}, "has 5 tokens, but 10 are needed .* lower --seq-len"),
        ({"seq_len": 65}, "more than this model's 64 positions"),
        ({"data": letters(0), "calibration": letters(0)}, "repeats the data"),
        ({"data": letters(0), "calibration": letters(1, 33) + letters(0)[7:]}, "repeats the data"),
    ],
)
def test_refusals(workload_of, flags, message):
    with pytest.raises(qplug.UsageError, match=message):
        workload_of(**{"seq_len": 10} | flags)


def test_without_a_file_the_model_samples_its_own_text(workload_of):
    workload = workload_of(seq_len=12, calibration_samples=3)
    state = torch.get_rng_state()
    first = workload.calibration()
    assert torch.equal(torch.get_rng_state(), state)
    assert [batch["input_ids"].shape for batch in first.batches] == [(1, 12)] * 3
    assert len(set(texts(first.batches))) == 3
    assert texts(first.batches) == texts(workload.calibration().batches)
    assert not first.warnings
