import copy

import pytest
import torch
from torch.profiler import profile

from resources.runtime.devices import move_to_device

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this torch has no MKL to stand in for")


def outputs_and_kernels(model, inputs):
    with torch.no_grad(), profile() as profiler:
        outputs = model(inputs)
    return outputs, {event.name for event in profiler.events()}


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(
    ("tokens", "dtype", "is_by_onednn"),
    [(40, torch.float32, True), (1, torch.float32, False), (40, torch.bfloat16, False)],
)
def test_large_float32_products_go_to_onednn_and_give_what_torch_does(tokens, dtype, is_by_onednn, has_bias):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(256, 512, bias=has_bias)).to(dtype)
    moved = move_to_device(copy.deepcopy(plain), "cpu")
    inputs = torch.randn(tokens, 3, 256, dtype=dtype).transpose(0, 1)  # as attention leaves them, out of order

    outputs, kernels = outputs_and_kernels(moved, inputs)

    torch.testing.assert_close(outputs, plain(inputs), atol=1e-5, rtol=1e-5)
    assert ("aten::mkldnn_linear" in kernels) == is_by_onednn
    assert moved.state_dict().keys() == plain.state_dict().keys()
