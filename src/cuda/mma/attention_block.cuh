/* One block of attention_kernel.cuh: its walk over the keys, and its results. */
#pragma once

#include "cuda/attention_results.cuh"
#include "cuda/mma/attention_copy.cuh"
#include "cuda/mma/attention_products.cuh"
#include "cuda/mma/warp_scores.cuh"
#include "cuda/mma/warp_softmax.cuh"
#include "problem/mma_attention_shapes.h"

struct attention_arguments {
    gw_attention_problem p;
    uint32_t band_heads, group_heads;
    uint32_t tiles_each; /* of a padded sequence */
    float unit;          /* of the scores that the softmax is given */
    float factor, slack; /* the softmax's */
    bool adjusts_scores;
    bool has_constant_extents;
};

template <typename Element, int CHANNELS_, int QUERIES_, int WARPS_, int KEYS_, int RESIDENT_, bool IS_GENERAL_>
struct attention_shape {
    using T = Element;
    static constexpr int CHANNELS = CHANNELS_, QUERIES = QUERIES_, WARPS = WARPS_, KEYS = KEYS_;
    static constexpr bool IS_GENERAL = IS_GENERAL_;
    static constexpr int THREADS = WARPS * WARP, WARP_QUERIES = QUERIES / WARPS, ELEMENT_BYTES = sizeof(T);
    static constexpr int STRIDE = GW_MMA_ATTENTION_ROW_BYTES(CHANNELS, ELEMENT_BYTES);
    static constexpr int SHARED_BYTES = GW_MMA_ATTENTION_SHARED_BYTES(CHANNELS, ELEMENT_BYTES, QUERIES, KEYS);
    static constexpr bool IS_BUILT =
        !IS_TURING || (SHARED_BYTES <= 64 * 1024 && GW_MMA_ATTENTION_SUITS_TURING(CHANNELS, IS_GENERAL));
    static constexpr int RESIDENT = IS_TURING && RESIDENT_ > 2 ? RESIDENT_ - 1 : RESIDENT_;
};

/* A block's tile of queries as one warp sees it. */
struct warp_queries {
    gw_sequence sequence;
    gw_range queries;
    int head, kv_head;
    int first_row; /* the warp's, in the tile */

    /* Of the lane's rows, which are 8 apart. */
    __device__ __forceinline__ int query_of(int row) const
    {
        return queries.first + first_row + 8 * row + lane_index() / 4;
    }

    /* Rows past the end stand in for the last. */
    __device__ __forceinline__ int capped(int query) const
    {
        return min(query, queries.end - 1);
    }
};

template <typename Shape>
struct attention_block {
    using T = typename Shape::T;
    static constexpr int CHANNELS = Shape::CHANNELS, KEYS = Shape::KEYS, STRIDE = Shape::STRIDE;
    static constexpr int TILES = Shape::WARP_QUERIES / 16, NOTE_WORDS = sizeof(warp_queries) / 4;
    using products = attention_products<T, CHANNELS, TILES, KEYS, STRIDE>;
    using softmax_type = warp_softmax<TILES, !Shape::IS_GENERAL && !IS_FP32<T>>;
    using key_copy = head_copy<Shape, KEYS>;

    const attention_arguments &a;
    const gw_attention_problem &p;
    uint32_t shared, own_rows;

    __device__ __forceinline__ volatile int &note_word(int i) const
    {
        return *shared_pointer<volatile int>(own_rows + (i / 4 + 1) * STRIDE - 16 + i % 4 * 4);
    }

    /* The walk has no registers for what it seldom needs. */
    __device__ __forceinline__ void note(const warp_queries &own) const
    {
        int words[NOTE_WORDS];
        memcpy(words, &own, sizeof own);
#pragma unroll
        for (int i = 0; i < NOTE_WORDS; i++)
            if (lane_index() == 0)
                note_word(i) = words[i];
        __syncwarp();
    }

    __device__ __forceinline__ warp_queries recall() const
    {
        int words[NOTE_WORDS];
        warp_queries own;
#pragma unroll
        for (int i = 0; i < NOTE_WORDS; i++)
            words[i] = note_word(i);
        memcpy(&own, words, sizeof own);
        return own;
    }

    /* `first` is this thread's source for the sequence's key 0, if there is no table. */
    __device__ __forceinline__ void start_keys(key_copy &copy, uint32_t tile, const gw_heads &heads, const char *first,
                                               gw_range keys, int channels) const
    {
        if (Shape::IS_GENERAL && p.lookup.kind != GW_CONTIGUOUS) {
            const warp_queries own = recall();
            copy.start_by_table(tile, p, heads, own.sequence, keys, own.kv_head, channels);
        } else {
            copy.start(tile, heads, first + keys.first * heads.token_stride * Shape::ELEMENT_BYTES,
                       keys.end - keys.first, channels);
        }
    }

    __device__ __forceinline__ void adjust(float (&scores)[TILES][KEYS / 2], gw_range keys) const
    {
        const warp_queries own = recall();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const score_row upper = {own.capped(own.query_of(2 * tile)), own.head};
            const score_row lower = {own.capped(own.query_of(2 * tile + 1)), own.head};
            score_tile{p, own.sequence, upper, lower, keys}.adjust<T>(scores[tile]);
        }
    }

    __device__ __forceinline__ void hide(float (&scores)[TILES][KEYS / 2], int first_key) const
    {
        const warp_queries own = recall();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            hide_outside(scores[tile], first_key,
                         {gw_keys_seen_by(&p, &own.sequence, own.capped(own.query_of(2 * tile))),
                          gw_keys_seen_by(&p, &own.sequence, own.capped(own.query_of(2 * tile + 1)))});
    }

    __device__ __forceinline__ void walk(const warp_queries &own, gw_range keys, softmax_type &softmax,
                                         float (&sums)[TILES][CHANNELS / 2]) const
    {
        const uint32_t key_tile = shared + Shape::QUERIES * STRIDE, value_tile = key_tile + KEYS * STRIDE;
        const gw_sequence &sequence = own.sequence;
        const int first_query = own.queries.first + own.first_row;
        const gw_range plain = gw_keys_seen_by_all(&p, &sequence, own.capped(first_query),
                                                   own.capped(first_query + Shape::WARP_QUERIES - 1));
        const gw_key_place place = {sequence.index, sequence.keys.start + key_copy::own_row()};
        const char *k = key_copy::source_in(p.k, place, own.kv_head), *v = key_copy::source_in(p.v, place, own.kv_head);
        const char *q = key_copy::source_in(
            p.q, {sequence.index, sequence.queries.start + own.queries.first + key_copy::own_row()}, own.head);
        head_copy<Shape, Shape::QUERIES> query_copy;
        key_copy copy;
        pin(k);
        pin(v);
        query_copy.start(shared, p.q, q, own.queries.end - own.queries.first, p.head_size);
        start_keys(copy, key_tile, p.k, k, keys, p.head_size);
        query_copy.finish(shared);
#pragma unroll 1
        for (; keys.first < keys.end; keys.first += KEYS) {
            float scores[TILES][KEYS / 2] = {};
            copy.finish(key_tile);
            __syncthreads();
            start_keys(copy, value_tile, p.v, v, keys, p.value_size);
            products::score(scores, own_rows, key_tile);
            copy.finish(value_tile);
            __syncthreads();
            start_keys(copy, key_tile, p.k, k, {keys.first + KEYS, keys.end}, p.head_size);
            if constexpr (Shape::IS_GENERAL)
                if (a.adjusts_scores)
                    adjust(scores, keys);
            if (keys.first < plain.first || keys.first + KEYS > plain.end)
                hide(scores, keys.first);
            softmax.weigh(scores, sums, a.factor, a.slack);
            products::add_values(sums, scores, value_tile);
        }
        copy.finish(key_tile);
    }

    /* Writes the statistics, and leaves the warp's results in place of its queries. */
    __device__ __forceinline__ void end_rows(const warp_queries &own, const softmax_type &softmax,
                                             const float (&sums)[TILES][CHANNELS / 2]) const
    {
        float highest = -INFINITY;
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++) {
            const int query = own.query_of(row);
            const float level = softmax.levels[row] * a.unit;
            const gw_softmax_end end = gw_end_softmax(&p, own.head, level, lanes_sum<4>(softmax.totals[row]));
            products::set_down(own_rows + (8 * row + lane_index() / 4) * STRIDE, sums[row / 2], row % 2, end.share);
            const int64_t lse_index = query < own.queries.end ? gw_lse_index(&p, &own.sequence, query, own.head) : -1;
            if (lse_index >= 0 && lane_index() % 4 == 0)
                static_cast<float *>(p.lse.data)[lse_index] = end.lse;
            highest = query < own.queries.end ? fmaxf(highest, level) : highest;
        }
        if (p.max_logits) {
            highest = lanes_max<WARP>(highest);
            if (lane_index() == 0)
                raise_max_logit(p, own.head, highest);
        }
    }

    __device__ __forceinline__ void write_results(const warp_queries &own) const
    {
        constexpr int ACROSS = key_copy::ACROSS;
        const int byte = key_copy::own_byte(), bytes = p.value_size * Shape::ELEMENT_BYTES - byte;
#pragma unroll
        for (int first = 0; first < Shape::WARP_QUERIES; first += WARP / ACROSS) {
            const int row = first + lane_index() / ACROSS, query = own.queries.first + own.first_row + row;
            char *to = static_cast<char *>(p.out.data) +
                       gw_query_index(&p.out, &own.sequence, query, own.head) * Shape::ELEMENT_BYTES + byte;
#pragma unroll
            for (int offset = 0; offset < CHANNELS * Shape::ELEMENT_BYTES; offset += ACROSS * 16)
                store_if(query < own.queries.end && offset < bytes, reinterpret_cast<uint4 *>(to + offset),
                         *shared_pointer<uint4>(own_rows + row * STRIDE + byte + offset));
        }
    }

    __device__ __forceinline__ void attend(warp_queries own) const
    {
        const gw_range keys = gw_keys_seen_by_any(&p, &own.sequence, own.queries.first, own.queries.end - 1);
        softmax_type softmax;
        float sums[TILES][CHANNELS / 2] = {};
        note(own);
        if (keys.first < keys.end)
            walk(own, keys, softmax, sums);
        own = recall();
        end_rows(own, softmax, sums);
        __syncwarp();
        write_results(own);
    }
};
