"""Random GEMMs as PyTorch tensors, and their results in float64 from the same rounded values."""

import torch

E4M3 = torch.float8_e4m3fn
ACTIVATIONS = {
    None: lambda y: y,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda y: torch.nn.functional.gelu(y, approximate="tanh"),
    "relu": torch.relu,
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
# The types of x, w and y.
TYPES = {
    "fp32": (torch.float32, torch.float32, torch.float32),
    "fp16": (torch.float16, torch.float16, torch.float16),
    "bf16": (torch.bfloat16, torch.bfloat16, torch.bfloat16),
    "fp16 to fp32": (torch.float16, torch.float16, torch.float32),
    "e4m3 to fp16": (E4M3, E4M3, torch.float16),
    "e4m3 to bf16": (E4M3, E4M3, torch.bfloat16),
    "e4m3 to fp32": (E4M3, E4M3, torch.float32),
    "fp16 by e4m3": (torch.float16, E4M3, torch.float16),
    "bf16 by e4m3": (torch.bfloat16, E4M3, torch.bfloat16),
    "fp32 by e4m3": (torch.float32, E4M3, torch.float32),
}


def normal(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def factors(device, *shape):
    return torch.rand(shape, device=device) + 0.5


def sum_error(x, tokens, weights, fast_accumulation):
    """As docs/gemm.md states it, for terms of like size."""
    magnitudes = tokens.abs() @ weights.abs().T
    if x.dtype != E4M3 or not x.is_cuda:
        return 2.0**-18 * magnitudes
    # Each product loses half of the sum's 13th bit on average, and the running sum averages half of the last.
    drift = x.shape[-1] * 2.0**-15 * (tokens @ weights.T).abs() if fast_accumulation else 0
    return 2.0**-10 * magnitudes + drift


def assert_right(y, x, w, *, alpha=1.0, x_scale=1.0, w_scale=1.0, bias=None, activation=None, residual=None, **options):
    def rows(matrix, scale):
        values = matrix.double().reshape(-1, matrix.shape[-1])
        return values * torch.as_tensor(scale, device=matrix.device, dtype=torch.float64).reshape(-1, 1)

    tokens, weights = rows(x, x_scale), rows(w, w_scale)
    sums = alpha * tokens @ weights.T + (0 if bias is None else bias.double())
    value = ACTIVATIONS[activation](sums)
    addend = torch.zeros_like(value) if residual is None else residual.double().reshape(value.shape)
    rounding = torch.finfo(y.dtype)
    # No activation is steeper than 1.13. Theirs are approximations, as good as the result's type shows.
    bound = 1.13 * abs(alpha) * sum_error(x, tokens, weights, options.get("fast_accumulation"))
    bound += max(rounding.eps, 2.0**-20) * (
        value.abs() + addend.abs() + (1 + sums.abs() if activation else rounding.tiny)
    )
    assert y.shape == (*x.shape[:-1], w.shape[0])
    excess = (y.double().reshape(value.shape) - value - addend).abs() / bound
    assert excess.max() <= 1, f"{excess.max():.3g} times the bound, at {divmod(int(excess.argmax()), w.shape[0])}"


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
