"""Inputs that have broken other libraries' attention, on every kernel that takes them."""

import itertools

import pytest
import torch

import godwit
from attention_reference import assert_close, integers, on_every_kernel, random, unfused

needs_gpu = pytest.mark.skipif(len(godwit.devices()) == 1, reason="no GPU")
STATISTICS = {"return_lse": True, "return_max_logit": True}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_rows_that_see_no_key(device):
    q, k, v = (random(device, 1, 8, 2, 64) for _ in "qkv")
    mask = torch.zeros(8, 8, dtype=torch.bool, device=device)
    mask[:4, :4] = True
    for out, lse in on_every_kernel(q, k, v, mask=mask, return_lse=True):
        assert_close(out, q, k, v, mask=mask)
        assert (out[:, 4:] == 0).all()
        assert (lse[..., 4:] == -torch.inf).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (0, 0, 0)])
def test_empty_operands(device, batch, queries, keys):
    q, k, bias = (
        random(device, batch, queries, 2, 64),
        random(device, batch, keys, 2, 64),
        random(device, queries, keys),
    )
    out, lse, highest = godwit.attention(q, k, k, bias=bias, causal="bottom_right", **STATISTICS)
    assert torch.equal(out, torch.zeros_like(q))
    assert torch.equal(lse, torch.full((batch, 2, queries), -torch.inf, device=device))
    assert highest.tolist() == [-torch.inf] * 2


@pytest.mark.parametrize(("rows", "sequences"), [(5, 0), (0, 0), (0, 2), (5, 2)])
def test_packed_tokens_without_a_query(device, rows, sequences):
    q, offsets = random(device, rows, 2, 64), integers(device, *[0] * (sequences + 1))
    for length, shape in [(None, (rows, 2)), (3, (sequences, 2, 3))]:
        packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "lse_length": length}
        out, lse = godwit.attention(q, q, q, return_lse=True, **packed)
        assert torch.equal(out, torch.zeros_like(q))
        assert torch.equal(lse, torch.full(shape, -torch.inf, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_bias_of_the_lowest_float_hides_nothing(device, dtype):
    q, k, v = (random(device, 1, 70, 2, 64, dtype=dtype) for _ in "qkv")
    bias = torch.zeros(70, 70, dtype=dtype, device=device)
    bias[3] = bias[:, 60:] = torch.finfo(dtype).min
    for out in on_every_kernel(q, k, v, bias=bias):
        torch.testing.assert_close(out.double(), unfused(q, k, v, bias=bias)[0], rtol=0, atol=0.02)


def test_no_bit_depends_on_what_lies_past_a_length(device):
    q, k, v = random(device, 2, 1, 2, 64), random(device, 2, 3, 2, 64), random(device, 2, 3, 2, 64)
    lengths = integers(device, 1, 3)
    clean = on_every_kernel(q, k, v, kv_lens=lengths)
    k[0, 1:] = v[0, 1:] = torch.nan
    for out, expected in zip(on_every_kernel(q, k, v, kv_lens=lengths), clean, strict=True):
        assert torch.equal(out, expected)
        assert_close(out, q, k, v, kv_lens=lengths)


@pytest.mark.parametrize(
    ("rows", "starts", "lengths"), [(946, (0, 144, 432, 944), None), (40, (0, 12, 20, 28, 40), (9, 8, 8, 12))]
)
def test_spare_and_gap_rows(device, rows, starts, lengths):
    used = lengths or [end - start for start, end in itertools.pairwise(starts)]
    spans = [slice(start, start + length) for start, length in zip(starts, used, strict=False)]
    is_spare = torch.ones(rows, dtype=torch.bool, device=device)
    for span in spans:
        is_spare[span] = False
    q, k, v = qkv = random(device, 3, rows, 2, 64)
    qkv[:, is_spare] = 100
    offsets, lengths = integers(device, *starts), lengths and integers(device, *lengths)
    packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "q_lens": lengths, "kv_lens": lengths}
    exact = torch.stack([unfused(*qkv[:, None, span])[2] for span in spans]).amax(0)
    for out, lse, highest in on_every_kernel(q, k, v, **packed, **STATISTICS):
        for span in spans:
            assert_close(out[None, span], *qkv[:, None, span])
        assert (out[is_spare] == 0).all()
        assert (lse[is_spare] == -torch.inf).all()
        torch.testing.assert_close(highest, exact.float(), rtol=0, atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("queries", [1, 130])
def test_over_two_billion_elements(queries):
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB of the GPU's memory")
    q = random("cuda", 700, queries, 1, 128, dtype=torch.bfloat16)
    k, v = (torch.zeros(700, 24000, 1, 128, dtype=q.dtype, device="cuda") for _ in "kv")
    k[-1].normal_()
    v[-1].normal_()
    lengths = integers("cuda", *[64] * 699, 24000)
    for out in on_every_kernel(q, k, v, kv_lens=lengths):
        assert_close(out[-1:], q[-1:], k[-1:], v[-1:])
        assert not out[:-1].any()


def test_offsets_over_two_billion_on_the_cpu():
    """The memory between the two sequences is never touched, so it costs nothing."""
    q = random("cpu", 2, 3, 1, 128, dtype=torch.bfloat16)
    k = torch.empty(2**31 + 2**13, dtype=q.dtype).as_strided((2, 50, 1, 128), (2**31 + 128, 128, 128, 1)).normal_()
    for out in on_every_kernel(q, k, k):
        assert_close(out, q, k, k)


@pytest.mark.parametrize("many", ["sequences", "packed sequences", "heads"])
def test_more_than_a_grids_axis_holds(device, many):
    tokens, size = (16, 80) if device == "cuda" else (2, 4)
    q, k, v = qkv = random(device, 3, 65536, tokens, 1, size)
    offsets = torch.arange(65537, device=device) * tokens
    operands, options = {
        "sequences": (qkv, {}),
        "packed sequences": (qkv.flatten(1, 2), {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}),
        "heads": (qkv.transpose(1, 3), {}),
    }[many]
    for out in on_every_kernel(*operands, **options):
        out = (out.transpose(0, 2) if many == "heads" else out).reshape(q.shape)
        assert out.isfinite().all()
        assert_close(out[::257], q[::257], k[::257], v[::257])


@pytest.mark.parametrize("size", [4, 40, 80])
def test_a_bias_at_any_address(device, size):
    q, k, v = random(device, 2, 20, 2, size), random(device, 2, 43, 2, size), random(device, 2, 43, 2, size)
    for skipped in range(9):
        bias = random(device, skipped + 2 * 20 * 43)[skipped:].view(2, 1, 20, 43)
        for out in on_every_kernel(q, k, v, bias=bias):
            assert_close(out, q, k, v, bias=bias)


def test_operands_whose_strides_are_zero(device):
    q, k, v = random(device, 3, 5, 2, 64), random(device, 1, 70, 1, 64), random(device, 1, 1, 1, 1)
    k, v = k.expand(3, 70, 2, 64), v.expand(3, 70, 2, 64)
    for out in on_every_kernel(q, k, v) + on_every_kernel(q, k, v.contiguous()):
        assert_close(out, q, k, v)


@needs_gpu
@pytest.mark.parametrize("queries", [1, 200])
def test_a_captured_call_follows_its_inputs(queries):
    q, k, v = (random("cuda", 3, length, 4, 64) for length in (queries, 900, 900))
    options = {"kv_lens": integers("cuda", 5, 900, 64), "causal": "bottom_right", **STATISTICS}
    for kernel in godwit.select_attention(q, k, v, **options).accepted:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            captured = godwit.attention(q, k, v, kernel=kernel, **options)
        for _ in range(3):
            q.normal_()
            options["kv_lens"].random_(901)
            graph.replay()
            assert all(map(torch.equal, captured, godwit.attention(q, k, v, kernel=kernel, **options)))


def test_every_call_gives_the_same_bits(device):
    q, k, v = (random(device, 2, 2048 if device == "cuda" else 150, 8, 64, dtype=torch.bfloat16) for _ in "qkv")
    first = godwit.attention(q, k, v, **STATISTICS)
    for _ in range(30):
        assert all(map(torch.equal, first, godwit.attention(q, k, v, **STATISTICS)))


def test_a_short_lse_leaves_no_row_unwritten(device):
    q, k, v = (random(device, 300, 2, 64) for _ in "qkv")
    offsets = integers(device, 0, 300)
    for out, lse in on_every_kernel(
        q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, return_lse=True, lse_length=128
    ):
        assert_close(out[None], q[None], k[None], v[None])
        torch.testing.assert_close(lse, unfused(q[None], k[None], v[None])[1][..., :128].float(), rtol=0, atol=1e-2)


def test_the_causal_corner(device):
    q, k, v = random(device, 1, 1, 2, 64), random(device, 1, 4, 2, 64), random(device, 1, 4, 2, 64)
    for out in on_every_kernel(q, k, v, causal="top_left"):
        assert torch.equal(out, v[:, :1])
    for out in on_every_kernel(q, k, v, causal="bottom_right"):
        assert_close(out, q, k, v)


def test_lengths_out_of_range_are_clamped(device):
    q, k, v = (random(device, 3, 9, 2, 64) for _ in "qkv")
    wrong, clamped = torch.tensor([2**32 + 3, -7, 10], device=device), integers(device, 9, 0, 9)
    for out in on_every_kernel(q, k, v, q_lens=wrong, kv_lens=wrong):
        assert_close(out, q, k, v, q_lens=clamped, kv_lens=clamped)


@needs_gpu
def test_128k_tokens_take_little_memory():
    q, k, v = (torch.randn(1, 131072, 16, 64, dtype=torch.bfloat16, device="cuda") for _ in "qkv")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = godwit.attention(q, k, v, causal="top_left", window=(2048, -1))
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 64 << 20
    assert_close(out[:, -8:], q[:, -8:], k[:, -3000:], v[:, -3000:], causal="bottom_right", window=(2048, -1))


def test_a_repeated_call_keeps_its_tuple_of_shifts(device):
    q = torch.randn(2, 4, 1, 8, generator=torch.manual_seed(0)).to(device)
    first = godwit.attention(q, q, q, causal="top_left", shift=(1, 3))
    _litter = [torch.full((2,), -9, dtype=torch.int32, device=device) for _ in range(64)]
    assert torch.equal(godwit.attention(q, q, q, causal="top_left", shift=(1, 3)), first)


def test_a_huge_softcap_changes_nothing(device):
    q = torch.randn(1, 32, 2, 64, generator=torch.manual_seed(0)).half().to(device)
    torch.testing.assert_close(godwit.attention(q, q, q, softcap=1e9), godwit.attention(q, q, q), atol=2e-3, rtol=2e-3)
