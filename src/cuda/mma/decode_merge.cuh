/* Merging the summaries of parts of the keys, in a fixed order, and writing the results. A thread takes an item: four
 * channels of one row. */
#pragma once

#include "cuda/mma/decode_unit.cuh"
#include "cuda/numbers.cuh"

struct decode_summary {
    float values[4];
    float highest, total;
};

/* `first` is the row's first summary, and the others follow `stride` bytes apart. */
template <int CHANNELS>
__device__ __forceinline__ decode_summary merge_summaries(const char *first, int count, int stride, int channel)
{
    constexpr int TOGETHER = 8;
    decode_summary all = {{}, -INFINITY, 0};
#pragma unroll 1
    for (; count > 0; count -= TOGETHER, first += static_cast<int64_t>(TOGETHER) * stride) {
        float4 values[TOGETHER];
        float2 weights[TOGETHER];
        float raised = all.highest;
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) {
            const float *summary = reinterpret_cast<const float *>(first + min(i, count - 1) * stride);
            values[i] = *reinterpret_cast<const float4 *>(summary + channel);
            weights[i] = *reinterpret_cast<const float2 *>(summary + CHANNELS);
            raised = fmaxf(raised, weights[i].x);
        }
        const float reference = raised == -INFINITY ? 0 : raised;
        const float shrink = fast_exp2((all.highest - reference) * LOG2_E);
        all = {{all.values[0] * shrink, all.values[1] * shrink, all.values[2] * shrink, all.values[3] * shrink},
               raised,
               all.total * shrink};
#pragma unroll
        for (int i = 0; i < TOGETHER; i++) {
            const float share = i < count ? fast_exp2((weights[i].x - reference) * LOG2_E) : 0;
            all.values[0] += share * values[i].x;
            all.values[1] += share * values[i].y;
            all.values[2] += share * values[i].z;
            all.values[3] += share * values[i].w;
            all.total += share * weights[i].y;
        }
    }
    return all;
}

/* Where an item's result goes. It is found before the summaries are ready. */
template <typename T>
struct decode_result {
    const decode_unit &unit;
    decode_unit::row row;
    int channel;
    T *out;

    __device__ __forceinline__ decode_result(const decode_unit &owner, int index, int first_channel)
        : unit(owner), row(unit.row_at(index)), channel(first_channel)
    {
        const gw_attention_problem &p = unit.a.p;
        out = static_cast<T *>(p.out.data) + gw_query_index(&p.out, &unit.sequence, row.query, row.head) + channel;
        pin(out);
    }

    __device__ __forceinline__ void write(const decode_summary &all) const
    {
        const gw_attention_problem &p = unit.a.p;
        if (!row.is_live || channel >= p.value_size)
            return;
        float share = all.total == 0 ? 0 : fast_reciprocal(all.total);
        if (p.sinks || p.lse.data || p.max_logits) {
            const gw_softmax_end end = gw_end_softmax(&p, row.head, all.highest, all.total);
            const int64_t lse_index = gw_lse_index(&p, &unit.sequence, row.query, row.head);
            share = end.share;
            if (channel == 0 && lse_index >= 0)
                static_cast<float *>(p.lse.data)[lse_index] = end.lse;
            if (channel == 0)
                raise_max_logit(p, row.head, all.highest);
        }
        const float *v = all.values;
        *reinterpret_cast<uint2 *>(out) = {pack<T>(v[0] * share, v[1] * share), pack<T>(v[2] * share, v[3] * share)};
    }
};
