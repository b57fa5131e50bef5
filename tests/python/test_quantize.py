"""godwit.quantize against PyTorch's conversion, on each device."""

import numpy as np
import pytest
import torch

import godwit
from gemm_support import E4M3, normal, same_bits


def test_overflow_saturates(device):
    x = torch.tensor([448, 464, 465, 1000, -1000, torch.inf, -torch.inf, torch.nan], device=device)
    values, scale = godwit.quantize(x, scale=1.0)
    assert values.float().tolist()[:-1] == [448, 448, 448, 448, -448, 448, -448]
    assert values.float()[-1].isnan()
    assert (values.dtype, scale.shape, scale.item()) == (E4M3, (), 1)


def test_every_half_precision_number_rounds_to_the_nearest(device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16)
    x = x[x.isfinite()]
    assert same_bits(godwit.quantize(x, scale=1)[0], x.float().clamp(-448, 448).to(E4M3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("granularity", ["tensor", "row"])
@pytest.mark.parametrize("shape", [(7,), (1, 1), (2, 3, 33), (300, 1024)])
def test_dynamic_scales(device, dtype, granularity, shape):
    torch.manual_seed(0)
    x = normal(device, dtype, *shape[:-1], shape[-1] + 3)[..., 1:-2]
    values, scale = godwit.quantize(x, granularity)
    peak = x.float().abs().amax(-1, keepdim=True) if granularity == "row" else x.float().abs().max()
    assert same_bits(scale.reshape(-1), (peak.double() / 448).float().reshape(-1))
    assert scale.shape == peak.shape
    assert same_bits(values, (x.double() / scale.double()).float().clamp(-448, 448).to(E4M3))
    assert same_bits(godwit.quantize(x, granularity, scale=scale)[0], values)


def test_rows_of_zeros_and_of_non_finite_values(device):
    x = torch.tensor([[0, 0, 0], [torch.inf, 2, torch.nan], [1e-44, 0, 0]], device=device)
    values, scale = godwit.quantize(x, "row")
    assert scale[:2, 0].tolist() == pytest.approx([1, 2 / 448])
    assert values.float().nan_to_num(-1)[:2].tolist() == [[0, 0, 0], [448, 448, -1]]
    assert scale[2] > 0 and values.float()[2].isfinite().all()


def test_empty_arrays_and_single_numbers():
    for shape, granularity, scale_shape in [((0, 4), "tensor", ()), ((0, 4), "row", (0, 1)), ((3, 0), "row", (3, 1))]:
        values, scale = godwit.quantize(np.zeros(shape, np.float32), granularity)
        assert (values.shape, values.dtype, scale.shape) == (shape, np.uint8, scale_shape)
        assert (scale == 1).all()
    values, scale = godwit.quantize(np.array(896, np.float32))
    assert (values.tolist(), scale.tolist()) == (0x7E, 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"granularity": "block"}, "granularity is 'block'"),
        ({"x": np.ones(3, np.int32)}, "x is int32"),
        ({"scale": 0}, "scale is 0"),
        ({"scale": np.ones(4, np.float32)}, "scale has 4 values, and this granularity needs 1"),
    ],
)
def test_bad_arguments_are_named(changes, words):
    with pytest.raises(godwit.InvalidError, match=words):
        godwit.quantize(**{"x": np.ones((4, 8), np.float32)} | changes)
