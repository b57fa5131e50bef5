"""godwit.torch's functions keep the conventions of PyTorch and of FlashAttention-2."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import godwit.torch as gt
from attention_reference import assert_close, integers, random, unfused
from godwit import InvalidError, UnsupportedError
from gradient_reference import gradient_check, gradients_by, operands


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_godwit_alone_does_not_import_pytorch():
    code = "import sys, numpy, godwit; q = numpy.ones((1, 2, 1, 8), 'f'); godwit.attention(q, q, q, dropout=0.5)"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=Path(gt.__file__).parents[2], check=True)


def assert_as_pytorchs(query, key, value, attn_mask=None, **options):
    def results(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in (query, key, value)]
        is_bias = type(attn_mask) is torch.Tensor and attn_mask.is_floating_point()
        leaves += [attn_mask.detach().to(dtype).requires_grad_()] if is_bias else []
        out = function(*leaves[:3], leaves[3] if is_bias else attn_mask, **options)
        d_out = torch.arange(out.numel(), device=out.device).view(out.shape).sin()
        return [x.float() for x in (out, *torch.autograd.grad(out, leaves, d_out.to(dtype)))]

    exact = results(torch.nn.functional.scaled_dot_product_attention, torch.float64)
    torch.testing.assert_close(results(gt.scaled_dot_product_attention, torch.float32), exact, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "options"),
    [
        ((2, 3, 5), (2, 3, 9), None, None, {}),
        ((2, 3, 5), (2, 3, 9), None, None, {"is_causal": True, "scale": 0.3}),
        ((2, 3, 9), (2, 3, 5), None, None, {"is_causal": True}),
        ((2, 3, 5), (2, 3, 9), None, (5, 9), {}),
        ((2, 3, 5), (2, 3, 9), None, (2, 1, 1, 9), {}),
        ((2, 3, 5), (2, 3, 9), None, (3, 5, 9), {}),
        ((2, 6, 5), (2, 2, 9), None, (6, 5, 9), {"enable_gqa": True}),
        ((2, 6, 5), (2, 2, 9), (2, 3, 9), None, {"enable_gqa": True}),
        ((6, 5), (3, 9), None, None, {"enable_gqa": True}),
        ((2, 3, 5), (2, 1, 9), None, None, {}),
        ((2, 1, 5), (1, 3, 9), (9,), None, {}),
        ((5,), (9,), None, (5, 9), {}),
        ((4, 5), (4, 9), None, (4, 1, 9), {}),
        ((2, 4, 3, 5), (2, 4, 3, 9), None, (2, 1, 3, 5, 9), {}),
        ((2, 4, 3, 5), (2, 1, 3, 9), None, (4, 1, 1, 9), {}),
        ((2, 2, 2, 3, 5), (2, 2, 2, 3, 9), None, (2, 2, 2, 1, 1, 9), {}),
        ((2, 2, 2, 3, 5), (3, 9), None, (5, 9), {}),
    ],
    ids=str,
)
def test_sdpa_is_pytorchs(device, query, key, value, mask, options):
    shapes = (*query, 16), (*key, 16), (*(value or key), 8)
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    for attn_mask in [None] if mask is None else [bias := torch.randn(mask, device=device), bias > -1]:
        assert_as_pytorchs(*tensors, attn_mask, **options)


def test_sdpa_with_rows_that_are_all_hidden(device):
    tensors, bias = torch.randn(3, 2, 2, 6, 8, device=device), torch.randn(6, 6, device=device)
    bias[2] = bias[:, 4] = -torch.inf
    assert_as_pytorchs(*tensors, bias)
    assert_as_pytorchs(*tensors, bias.isfinite())


def test_sdpa_takes_a_causal_bias(device):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = operands(device, 2, 3, 7).values()
    for make, corner in (causal_lower_right, "bottom_right"), (causal_upper_left, "top_left"):
        out = gt.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), make(3, 7))
        assert_close(out.transpose(1, 2), q, k, v, causal=corner)


def test_dropout_keeps_the_mean(device):
    q, ones = random(device, 2, 200, 2, 64), torch.ones(2, 200, 2, 64, device=device).half()
    offsets = integers(device, 0, 100, 200)
    for out in [
        gt.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (0 * q, q, ones)), dropout_p=0.25),
        gt.flash_attn_func(0 * q, q, ones, 0.25),
        gt.flash_attn_varlen_func(0 * q[0], q[0], ones[0], offsets, offsets, 100, 100, 0.25),
    ]:
        assert abs(out.float().mean() - 1) < 0.015
        assert 0.03 < out.float().std() < 0.07


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 6, 5, 8), (2, 2, 9, 8)], {}, "grouped heads need enable_gqa=True"),
        ([(2, 6, 5, 8), (3, 4, 9, 8)], {"enable_gqa": True}, "must divide those of query"),
        ([(8,), (9, 8)], {}, r"each must be \[..., S, D\]"),
        ([(2, 3, 1, 5, 8), (9, 8)], {"attn_mask": torch.zeros(4, 1, 1, 5, 9)}, r"but the batch is \(2, 3\)"),
    ],
)
def test_a_wrong_sdpa_call_is_refused(shapes, options, message):
    query, key = map(torch.zeros, shapes)
    with pytest.raises(InvalidError, match=message):
        gt.scaled_dot_product_attention(query, key, key, **options)


def test_the_arguments_are_in_their_owners_order():
    common = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    for function, names in {
        gt.scaled_dot_product_attention: "query key value attn_mask dropout_p is_causal scale enable_gqa",
        gt.flash_attn_func: f"q k v {common}",
        gt.flash_attn_varlen_func: f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {common} block_table",
        gt.flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
        "return_softmax_lse",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize(("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (False, [5, 2]), (True, (4, -9))])
def test_flash_positions_count_from_the_bottom_right(device, causal, window):
    tensors, slopes = operands(device, 2, 20, 33), torch.rand(2, 2, device=device)
    ours = {"scale": 0.2, "align": "bottom_right", "window": window, "softcap": 9.0, "alibi_slopes": slopes}
    ours["causal"], d_out = "bottom_right" if causal else None, random(device, 2, 20, 2, 64)
    common = (0.0, 0.2, causal, window, 9.0, slopes, True)
    q_offsets, k_offsets = integers(device, 0, 20, 40), integers(device, 0, 33, 66)
    packing, check = (q_offsets, k_offsets, 20, 33), gradient_check(tensors | ours, d_out)
    for attend in [
        lambda q, k, v: gt.flash_attn_func(q, k, v, *common),
        lambda q, k, v: gt.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), *common),
        lambda q, k, v: gt.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), *packing, *common).view(
            q.shape
        ),
        lambda q, k, v: gt.flash_attn_varlen_kvpacked_func(
            q.flatten(0, 1), torch.stack([k, v], 2).flatten(0, 1), *packing, *common
        ).view(q.shape),
    ]:
        assert_close(attend(**tensors), **tensors, **ours)
        check(gradients_by(attend, tensors, d_out))


def test_packed_qkv(device):
    qkv = random(device, 2, 20, 3, 2, 64)
    assert_close(gt.flash_attn_qkvpacked_func(qkv, causal=True), *qkv.unbind(2), causal="top_left")
    out = gt.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), integers(device, 0, 20, 40), 20, 0.0, 0.3)
    assert_close(out.unflatten(0, (2, 20)), *qkv.unbind(2), scale=0.3)


def test_flash_marks_the_lse_of_an_empty_row_with_plus_infinity(device):
    q, k, v = operands(device, 1, 7, 4).values()
    exact = unfused(q, k, v, causal="bottom_right")[1].float()
    exact[..., :3] = torch.inf
    options = {"causal": True, "return_attn_probs": True}
    out, lse, _ = gt.flash_attn_func(q, k, v, **options)
    offsets = integers(device, 0, 7), integers(device, 0, 4)
    _, packed_lse, _ = gt.flash_attn_varlen_func(q[0], k[0], v[0], *offsets, 7, 4, **options)
    _, cache_lse = gt.flash_attn_with_kvcache(q, k, v, causal=True, return_softmax_lse=True)
    assert not out[:, :3].any()
    torch.testing.assert_close([lse, packed_lse[None], cache_lse], [exact] * 3, rtol=0, atol=1e-2)


def paged(cache, table):
    pages = torch.empty_like(cache).view(table.numel(), -1, *cache.shape[2:])
    pages[table.flatten()] = cache.view(pages.shape)
    return pages


def test_packed_queries_on_a_paged_cache(device):
    (q, k, v), table = operands(device, 2, 5, 32).values(), integers(device, 3, 0, 2, 1).view(2, 2)
    offsets = integers(device, 0, 5, 10), integers(device, 0, 30, 39)
    pages = paged(k, table), paged(v, table)
    out = gt.flash_attn_varlen_func(q.flatten(0, 1), *pages, *offsets, 5, 30, causal=True, block_table=table)
    assert_close(out.view(q.shape), q, k, v, kv_lens=integers(device, 30, 9), causal="bottom_right")


def turned(x, angles, interleaved):
    """[S, H, D] by [S or 1, pairs], as complex numbers."""
    pairs, x = angles.shape[1], x.clone()
    real, imaginary = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        real, imaginary = slice(0, pairs), slice(pairs, 2 * pairs)
    product = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, None]).exp()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@pytest.mark.parametrize("cache", ["plain", "longer", "picked", "padded", "picked and padded", "paged"])
@pytest.mark.parametrize(
    ("new", "pairs", "options"),
    [
        (0, 0, {}),
        (1, 8, {"rotary_interleaved": False}),
        (3, 0, {"causal": True}),
        (3, 4, {"causal": True}),
        (3, 8, {}),
        (3, 4, {"window_size": (6, 1), "rotary_interleaved": False}),
    ],
    ids=str,
)
def test_a_cache_is_appended_to_in_place(device, cache, new, pairs, options):
    check_an_append(device, cache, new, pairs, options, lengths=[29, 15])
    check_an_append(device, cache, new, pairs, options, lengths=[11, 28])  # which follows the first one's route


def check_an_append(device, cache, new, pairs, options, lengths):
    entries = [3, 0] if "picked" in cache else [0, 1]
    skipped = [4, 9] if "padded" in cache else [0, 0]
    caches = torch.full((2, 4 if "picked" in cache or cache == "longer" else 2, 32, 2, 16), torch.nan, device=device)
    for entry, start, end in zip(entries, skipped, lengths, strict=True):
        caches[:, entry, start:end].normal_()
    q, appended = torch.randn(2, new or 2, 4, 16, device=device), torch.randn(2, 2, new, 2, 16, device=device)
    angles, table = torch.rand(32, pairs, device=device) * 6, integers(device, 3, 0, 2, 1).view(2, 2)

    given = {"cache_seqlens": integers(device, *lengths), "block_table": table if cache == "paged" else None}
    given |= {"k": appended[0], "v": appended[1]} if new else {}
    given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()} if pairs else {}
    given |= {"cache_batch_idx": integers(device, *entries)} if "picked" in cache else {}
    given |= {"cache_leftpad": integers(device, *skipped)} if "padded" in cache else {}
    stored = [paged(each, table) if cache == "paged" else each.clone() for each in caches]
    out = gt.flash_attn_with_kvcache(q, *stored, **given, **options)

    interleaved, window = options.get("rotary_interleaved", True), options.get("window_size", (-1, -1))
    rules = {"align": "bottom_right", "causal": "bottom_right" if "causal" in options else None, "window": window}
    for b, (entry, start, end) in enumerate(zip(entries, skipped, lengths, strict=True)):
        caches[0, entry, end : end + new] = turned(appended[0, b], angles[end : end + new], interleaved)
        caches[1, entry, end : end + new] = appended[1, b]
        is_ordered = pairs and ("causal" in options or "window_size" in options)
        query = turned(q[b], angles[end : end + (new if is_ordered else 1)], interleaved)
        exact = unfused(query[None], *caches[:, entry, None, start : end + new], **rules)[0]
        torch.testing.assert_close(out[b], exact[0].float(), rtol=0, atol=1e-5)
    expected = [paged(each, table) if cache == "paged" else each for each in caches]
    torch.testing.assert_close(stored, expected, equal_nan=True)
    assert given["cache_seqlens"].tolist() == lengths


def test_one_length_for_a_whole_cache(device):
    q, k, v = operands(device, 2, 1, 32).values()
    out = gt.flash_attn_with_kvcache(q.clone().requires_grad_(), k, v, q, q, cache_seqlens=20)
    assert not out.requires_grad
    assert torch.equal(k[:, 20:21], q)
    assert_close(out, q, k[:, :21], v[:, :21])


def test_a_call_without_gradients_does_not_excuse_a_later_one():
    q, cache, slopes = torch.ones(2, 1, 1, 8), torch.zeros(2, 8, 1, 8), torch.ones(1, requires_grad=True)
    options = {"cache_seqlens": integers("cpu", 2, 3), "alibi_slopes": slopes}
    with torch.no_grad():
        gt.flash_attn_with_kvcache(q, cache, cache, q, q, **options)
    with pytest.raises(UnsupportedError, match="alibi_slopes"):
        gt.flash_attn_with_kvcache(q, cache, cache, q, q, **options)


def test_a_tensor_without_values_is_refused_beside_real_ones():
    q = torch.ones(2, 1, 1, 8)
    with pytest.raises(InvalidError, match="k is a tensor on meta, but q is on cpu"):
        gt.flash_attn_func(q, q.to("meta"), q)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": 8}, "cache_seqlens is 8, but it and any new keys must fit a cache of 8"),
        ({"cache_seqlens": None}, "needs k, v and cache_seqlens"),
        ({"v": None}, "needs k, v and cache_seqlens"),
        ({"v": torch.ones(1, 1, 1, 8)}, r"v is \[1, 1, 1, 8\], but must be \[2, 1, 1, 8\]"),
        ({"rotary_cos": torch.ones(8, 4)}, "go together"),
        ({"rotary_cos": torch.ones(8, 5), "rotary_sin": torch.ones(8, 5)}, "at most 4 pairs"),
        ({"block_table": torch.zeros(2, 1).int(), "cache_leftpad": torch.zeros(2).int()}, "takes neither"),
    ],
)
def test_a_wrong_append_is_refused_and_writes_nothing(changes, message):
    q, cache = torch.ones(2, 1, 1, 8), torch.zeros(2, 8, 1, 8)
    with pytest.raises(InvalidError, match=message):
        gt.flash_attn_with_kvcache(q, cache, cache, **{"k": q, "v": q, "cache_seqlens": 2} | changes)
    assert not cache.any()
