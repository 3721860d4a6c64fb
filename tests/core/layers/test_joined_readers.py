import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import qplug


class Readers(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.other = nn.Linear(64, 64), nn.Linear(64, 32), nn.Linear(64, 8)

    def forward(self, x):
        query = self.query(x)
        return query, self.other(query), self.key(x)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@torch.no_grad()
def test_layers_that_read_one_input_are_compiled_into_one_call(device):
    model, x = Readers().to(device, torch.bfloat16), torch.randn(2, 200, 64).to(device, torch.bfloat16)
    qplug.quantize(model, "dense:protect=false", [x])
    outputs, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), x)
    assert code.count("= torch.ops.qplug.run_layers.default(") == 1
    assert ("fused" in model.query.qplug_implementation) == (device == "cuda")
    torch.testing.assert_close(outputs, model(x), rtol=0, atol=0)
