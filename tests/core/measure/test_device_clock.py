import pytest
import torch

from qplug.measure.capture import CaptureError, capture
from qplug.measure.clocks import Effort, time_device, time_host
from qplug.measure.memory import call_peak_bytes

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return torch.device("cuda", 0)


def assert_cuda_is_usable(x):
    assert torch.randn(4, device=x.device).isfinite().all()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.cuda.get_sync_debug_mode() == 0
    torch.cuda.empty_cache()
    assert capture([lambda: x + torch.rand_like(x)], 1).time_ms(1) > 0


def test_every_copy_of_a_rotation_runs_equally_often(gpu):
    counters = torch.zeros(3, device=gpu)
    x = torch.randn(64, device=gpu)
    rotation = [lambda counter=counter: (counter.add_(1), x * 2)[1] for counter in counters]
    graph = capture(rotation, turns=2)
    counters.zero_()
    graph.graph.replay()
    assert graph.calls == 6
    assert counters.tolist() == [2, 2, 2]


def test_both_gpu_clocks_give_each_contender_its_samples(gpu):
    x = torch.randn(256, 256, device=gpu)
    calls = [lambda: x @ x, lambda: x + 1]
    effort = Effort(repeats=7, seconds=0)
    for samples in (
        time_device([[call] for call in calls], gpu, effort, 0.02),
        time_host(calls, gpu, effort),
    ):
        assert [len(taken) for taken in samples] == [7, 7]
        assert min(map(min, samples)) > 0


def test_a_call_that_waits_for_the_gpu_is_refused(gpu):
    x = torch.randn(64, device=gpu)
    with pytest.raises(CaptureError, match="synchronizing"):
        capture([lambda: x * x.sum().item()], 1)
    assert_cuda_is_usable(x)


def test_a_capture_that_the_driver_voids_leaves_cuda_usable(gpu):
    x = torch.randn(64, device=gpu)

    def call():
        y = x * 2
        event = torch.cuda.Event()
        event.record()
        event.query()
        return y

    with pytest.raises(CaptureError):
        capture([call], 1)
    assert_cuda_is_usable(x)


def test_work_on_another_stream_gets_no_device_time(gpu):
    x = torch.randn(64, device=gpu)
    elsewhere = torch.cuda.Stream()

    def call():
        y = torch.empty_like(x)
        x.sum()
        with torch.cuda.stream(elsewhere):
            torch.mul(x, 2, out=y)
        if not torch.cuda.is_current_stream_capturing():
            elsewhere.synchronize()
        return y

    with pytest.raises(CaptureError, match="does not give the eager call's output"):
        capture([call], 1)


def test_an_input_that_is_passed_through_survives_the_check(gpu):
    x = torch.ones(64, device=gpu)
    capture([lambda: (x, x * 2)], 1)
    assert x.sum() == 64


def test_peak_leaves_out_what_was_there_before(gpu):
    resident = torch.empty(1 << 24, dtype=torch.uint8, device=gpu)
    assert call_peak_bytes(lambda: resident[: 1 << 19] + 1, gpu) == 1 << 19
