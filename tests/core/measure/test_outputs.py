import dataclasses
import math

import pytest
import torch

from qplug import QplugError, output_metrics

NAN, INF = math.nan, math.inf


def measure(output, reference):
    output, reference = (
        torch.tensor(side) if isinstance(side, list) else side for side in (output, reference)
    )
    return {metric.name: metric.value for metric in output_metrics(output, reference)}


def test_the_formulas():
    expected = {"rel_error": 0.2, "psnr_db": 20 * math.log10(5 / math.sqrt(0.5)), "nonfinite": 0}
    assert measure([3.0, 5.0], [3.0, 4.0]) == pytest.approx(expected)
    assert measure([0.1], [0.2])["psnr_db"] == pytest.approx(20)
    assert measure([1.0], [1.0]) == {"rel_error": 0, "psnr_db": 100, "nonfinite": 0}


def test_nested_outputs_count_as_one_vector_of_their_floats():
    @dataclasses.dataclass
    class Output:
        sample: torch.Tensor

    def nested(last, label):
        return {"a": (Output(torch.tensor([3.0])), None), "b": [torch.tensor(last), torch.tensor(label)]}

    assert measure(nested(5.0, 7), nested(4.0, 900)) == measure([3.0, 5.0], [3.0, 4.0])


def test_integer_and_complex_outputs():
    assert measure([3, 5], [3, 4])["rel_error"] == pytest.approx(0.2)
    assert measure([3 + 5j], [3 + 4j])["rel_error"] == pytest.approx(0.2)


def test_half_precision_does_not_overflow():
    reference = torch.full((1000,), 60000, dtype=torch.float16)
    assert measure(-reference, reference)["rel_error"] == pytest.approx(2)


def test_nonfinite_values():
    assert measure([NAN, INF, 1.0], [1.0, 1.0, 1.0]) == {"nonfinite": 2}
    assert measure([-INF, 3.0, 5.0], [-INF, 3.0, 4.0]) == measure([3.0, 5.0], [3.0, 4.0])
    assert measure([NAN, 1.0], [NAN, 1.0])["nonfinite"] == 1
    assert "rel_error" not in measure([1.0, 1.0], [NAN, 1.0])


def test_what_has_no_value_is_absent():
    assert "rel_error" not in measure([1.0], [0.0])
    assert measure("text", "text") == {}
    assert measure(torch.empty(0), torch.empty(0)) == {"nonfinite": 0}


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(QplugError, match="shapes"):
        measure(torch.ones(4, 1), torch.ones(4, 4))
