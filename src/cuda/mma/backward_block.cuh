/* One block of backward_kernel.cuh: its walk over the other side, and its results. */
#pragma once

#include "cuda/backward_passes.cuh"
#include "cuda/mma/attention_copy.cuh"
#include "cuda/mma/attention_slots.cuh"
#include "cuda/mma/backward_sums.cuh"
#include "cuda/mma/warp_gradients.cuh"
#include "cuda/mma/warp_note.cuh"

struct backward_arguments {
    gw_attention_backward_problem problem;
    gw_statistics_table statistics;
    float *query_sums; /* NULL: dq has a kernel of its own */
    uint32_t band_heads, tiles_each;
    int group_heads;
    float factor; /* the scale in base 2 */
};

template <typename Element, backward_pass PASS, int CHANNELS_, int OWNED_, int WARPS_, int STEP_, int RESIDENT_,
          bool IS_GENERAL_>
struct backward_shape {
    using T = Element;
    static constexpr bool OWNS_KEYS = PASS == backward_pass::KEYS, FINDS_TOTALS = PASS == backward_pass::TOTALS;
    static constexpr int CHANNELS = CHANNELS_, OWNED = OWNED_, WARPS = WARPS_;
    /* Totals have the registers for longer steps, which split the owned rows less often. */
    static constexpr int STEP = FINDS_TOTALS && CHANNELS <= 128 ? 2 * STEP_ : STEP_;
    static constexpr bool IS_GENERAL = IS_GENERAL_;
    static constexpr int THREADS = WARPS * WARP, WARP_ROWS = OWNED / WARPS, TILES = WARP_ROWS / 16;
    static constexpr int PARTS = OWNS_KEYS && CHANNELS > 128 ? 2 : 1, SUM_CHANNELS = CHANNELS / PARTS;
    static constexpr int ELEMENT_BYTES = sizeof(T), STRIDE = GW_MMA_ATTENTION_ROW_BYTES(CHANNELS, ELEMENT_BYTES);
    static constexpr int SHARED_BYTES =
        OWNS_KEYS ? GW_MMA_BACKWARD_SHARED_BYTES(CHANNELS, ELEMENT_BYTES, OWNED, STEP) : 2 * (OWNED + STEP) * STRIDE;
    static_assert(!FINDS_TOTALS || SHARED_BYTES <= 99 * 1024, "kernel choice trusts this to fit any GPU with TF32");
    static constexpr bool IS_BUILT = !IS_TURING || SHARED_BYTES <= 64 * 1024;
    static constexpr int RESIDENT = IS_TURING && RESIDENT_ > 2 ? 2 : RESIDENT_;
};

/* A side's operands: the one in the scores, q or k, and the one in their gradients, d_out or v. */
template <bool OF_KEYS>
struct side_operands {
    const gw_attention_backward_problem &b;

    __device__ __forceinline__ const gw_heads &scoring() const
    {
        return OF_KEYS ? b.forward.k : b.forward.q;
    }

    __device__ __forceinline__ const gw_heads &valued() const
    {
        return OF_KEYS ? b.forward.v : b.d_out;
    }

    static __device__ __forceinline__ gw_key_place place_of(const gw_sequence &sequence, int row)
    {
        return {sequence.index, (OF_KEYS ? sequence.keys.start : sequence.queries.start) + row};
    }
};

template <typename Shape>
struct backward_block {
    using T = typename Shape::T;
    static constexpr bool OWNS_KEYS = Shape::OWNS_KEYS,
                          ADDS_TO_DQ = OWNS_KEYS && GW_MMA_BACKWARD_ADDS_TO_DQ(Shape::CHANNELS, sizeof(T));
    static constexpr int STEP = Shape::STEP, STRIDE = Shape::STRIDE, TILES = Shape::TILES;
    static constexpr int SUMS = Shape::SUM_CHANNELS / 2;
    static constexpr int OWN_VALUED = Shape::OWNED * STRIDE, SCORING = 2 * OWN_VALUED;
    static constexpr int VALUED = SCORING + STEP * STRIDE, GRADIENTS = VALUED + STEP * STRIDE;
    using scoring_products = attention_products<T, Shape::CHANNELS, TILES, STEP, STRIDE,
                                                OWNS_KEYS ? product_use::TRANSPOSED : product_use::BACKWARD>;
    using summing_products = attention_products<T, Shape::SUM_CHANNELS, TILES, STEP, STRIDE>;
    using step_copy = head_copy<Shape, STEP>;
    using statistics = tile_statistics<STRIDE, OWNS_KEYS>;
    using note = warp_note<side_tile, STRIDE>;
    using step_scores = float[TILES][STEP / 2];
    using step_bias = uint32_t[STEP / 2];
    using row_sums = float[TILES][SUMS];

    static_assert(TILES == 1 || !Shape::IS_GENERAL);
    static_assert(Shape::IS_GENERAL || !Shape::FINDS_TOTALS);

    const backward_arguments &a;
    const gw_attention_problem &p;
    uint32_t shared;
    int warp;
    int own_head; /* of k or of q */

    /* A step's place on the other side. Keys meet every head of their group in turn. */
    struct walk_place {
        int row, head;
    };

    /* A pass uses only some. */
    struct pass_sums {
        row_sums scoring, valued; /* toward dk or dq, and dv */
        query_totals totals[2];
    };

    __device__ __forceinline__ uint32_t own_rows() const
    {
        return shared + warp * Shape::WARP_ROWS * STRIDE;
    }

    static __device__ __forceinline__ int first_channel()
    {
        return Shape::PARTS > 1 ? static_cast<int>(blockIdx.z) * Shape::SUM_CHANNELS : 0;
    }

    __device__ __forceinline__ gradient_tile<OWNS_KEYS> tile_of(const side_tile &own, int tile, int head,
                                                                gw_range columns) const
    {
        return {p, own.sequence, head, {own.rows.first + warp * Shape::WARP_ROWS + 16 * tile, own.rows.end}, columns};
    }

    __device__ __forceinline__ void load_own(const side_tile &own) const
    {
        using own_copy = head_copy<Shape, Shape::OWNED>;
        const side_operands<OWNS_KEYS> side = {a.problem};
        const gw_key_place place = side.place_of(own.sequence, own.rows.first + own_copy::own_row());
        const int rows = own.rows.end - own.rows.first;
        own_copy scoring, valued;
        scoring.start(shared, side.scoring(), own_copy::source_in(side.scoring(), place, own_head), rows, p.head_size);
        valued.start(shared + OWN_VALUED, side.valued(), own_copy::source_in(side.valued(), place, own_head), rows,
                     p.value_size);
        if constexpr (!OWNS_KEYS) {
            const int64_t first = gw_statistics_row(&a.statistics, &p, &own.sequence, own_head) + own.rows.first;
            statistics{shared + OWN_VALUED}.put(statistics::fetch(a.statistics.data + first, rows), Shape::OWNED);
        }
        /* Elsewhere the first step's wait covers these too. */
        if constexpr (IS_TURING) {
            scoring.finish(shared);
            valued.finish(shared + OWN_VALUED);
        }
    }

    __device__ __forceinline__ void differentiate(step_scores &scores, step_scores &gradients, const step_bias &bias,
                                                  int head, gw_range columns, gw_dropout_stream stream,
                                                  bool hides) const
    {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            const statistics of_tile = {OWNS_KEYS ? shared + SCORING : own_rows() + OWN_VALUED + 16 * tile * STRIDE};
            auto add_bias = [&](const score_tile<OWNS_KEYS> &rules) { rules.add_bias(scores[tile], bias); };
            if constexpr (Shape::IS_GENERAL)
                tile_of(note{own_rows()}.read(), tile, head, columns)
                    .template differentiate<T, !Shape::FINDS_TOTALS>(scores[tile], gradients[tile], of_tile, add_bias,
                                                                     stream, hides);
            else
                differentiate_plainly(scores[tile], gradients[tile], of_tile, a.factor);
        }
    }

    __device__ __forceinline__ void hide(step_scores &scores, gw_range columns) const
    {
        const side_tile own = note{own_rows()}.read();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            tile_of(own, tile, 0, columns).hide(scores[tile]);
    }

    static __device__ __forceinline__ void add_totals(query_totals (&totals)[2], const step_scores &weights,
                                                      const step_scores &gradients)
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float weight = 0, gradient = 0;
#pragma unroll
            for (int i = 0; i < STEP / 4; i++) {
                weight += weights[0][i / 2 * 4 + 2 * row + i % 2];
                gradient += gradients[0][i / 2 * 4 + 2 * row + i % 2];
            }
            totals[row].weights += weight;
            totals[row].gradients += gradient;
        }
    }

    __device__ __forceinline__ void walk(const side_tile &own, gw_range met, pass_sums &sums) const
    {
        const side_operands<!OWNS_KEYS> other = {a.problem};
        const int first_head = OWNS_KEYS ? own_head * a.group_heads : own_head;
        const int end_head = first_head + (OWNS_KEYS ? a.group_heads : 1);
        const int fixed_head = OWNS_KEYS ? 0 : own_head / a.group_heads;
        const gw_key_place origin = other.place_of(own.sequence, step_copy::own_row());
        const char *scoring = step_copy::source_in(other.scoring(), origin, fixed_head);
        const char *valued = step_copy::source_in(other.valued(), origin, fixed_head);
        int64_t first_statistic = gw_statistics_row(&a.statistics, &p, &own.sequence, 0);
        gw_range interior = tile_of(own, 0, 0, met).interior(Shape::WARP_ROWS);
        pin(scoring);
        pin(valued);
        pin(first_statistic);
        pin(interior.first);
        pin(interior.end);

        step_copy copy;
        auto start = [&](int tile, const gw_heads &heads, const char *first, walk_place at, int channels) {
            const int64_t index = gw_head_index(&heads, 0, at.row, OWNS_KEYS ? at.head : 0);
            if (at.head < end_head)
                copy.start(shared + tile, heads, first + index * Shape::ELEMENT_BYTES, met.end - at.row, channels);
        };
        walk_place at = {met.first, first_head};
        gw_dropout_stream stream = {};
        load_own(own);
        start(VALUED, other.valued(), valued, at, p.value_size);
#pragma unroll 1
        while (at.head < end_head) {
            const walk_place next =
                at.row + STEP < met.end ? walk_place{at.row + STEP, at.head} : walk_place{met.first, at.head + 1};
            const int64_t statistic = first_statistic + at.head * a.statistics.rows + at.row;
            const gw_range columns = {at.row, met.end};
            const bool hides = at.row < interior.first || at.row + STEP > interior.end;
            step_scores scores = {}, gradients = {};
            if (Shape::IS_GENERAL && gw_drops(&p) && at.row == met.first)
                stream = gw_dropout_stream_of(&p.dropout, note{own_rows()}.read().sequence.index, at.head);
            step_bias bias;
            if (Shape::IS_GENERAL && p.bias.data)
                tile_of(note{own_rows()}.read(), 0, at.head, columns).as_scores().fetch_bias(bias);

            copy.finish(shared + VALUED);
            __syncthreads();
            start(SCORING, other.scoring(), scoring, at, p.head_size);
            const float4 fetched =
                statistics::fetch(a.statistics.data + statistic, OWNS_KEYS ? min(met.end - at.row, STEP) : 0);
            scoring_products::score(gradients, own_rows() + OWN_VALUED, shared + VALUED);
            if constexpr (OWNS_KEYS)
                statistics{shared + SCORING}.put(fetched, STEP);
            copy.finish(shared + SCORING);
            __syncthreads();

            if constexpr (!OWNS_KEYS)
                start(VALUED, other.valued(), valued, next, p.value_size);
            scoring_products::score(scores, own_rows(), shared + SCORING);
            if (!Shape::IS_GENERAL && hides)
                hide(scores, columns);
            differentiate(scores, gradients, bias, at.head, columns, stream, hides);

            const uint32_t part = shared + first_channel() * Shape::ELEMENT_BYTES;
            if constexpr (OWNS_KEYS) {
                if constexpr (ADDS_TO_DQ)
                    if (a.query_sums)
                        query_sums<Shape>{shared + GRADIENTS, warp}.put(gradients);
                summing_products::add_values(sums.valued, scores, part + VALUED);
                __syncthreads();
                start(VALUED, other.valued(), valued, next, p.value_size);
            }
            if constexpr (Shape::FINDS_TOTALS)
                add_totals(sums.totals, scores, gradients);
            else
                summing_products::add_values(sums.scoring, gradients, part + SCORING);
            if constexpr (ADDS_TO_DQ)
                if (a.query_sums)
                    query_sums<Shape>{shared + GRADIENTS, warp}.add(shared, a.query_sums + statistic * p.head_size,
                                                                    met.end - at.row, first_channel(), p.head_size);
            at = next;
        }
    }

    /* By way of the warp's own rows of shared memory. */
    __device__ __forceinline__ void write(const side_tile &own, uint32_t rows, const row_sums &sums, float factor,
                                          const gw_heads &to, int channels) const
    {
#pragma unroll
        for (int row = 0; row < 2 * TILES; row++)
            summing_products::set_down(rows + (8 * row + lane_index() / 4) * STRIDE, sums[row / 2], row % 2, factor);
        __syncwarp();
        const int first = own.rows.first + warp * Shape::WARP_ROWS;
        const gw_key_place place = side_operands<OWNS_KEYS>::place_of(own.sequence, first);
        write_rows<Shape, Shape::WARP_ROWS, Shape::SUM_CHANNELS>(
            rows, to, gw_head_index(&to, place.batch, place.token, own_head) + first_channel(), own.rows.end - first,
            channels - first_channel());
    }

    /* Of a row's four lanes, the first takes the upper row and the second the lower. */
    __device__ __forceinline__ void correct_statistics(const side_tile &own, const query_totals (&totals)[2]) const
    {
        const query_totals upper = totals[0].across<4>(), lower = totals[1].across<4>();
        const int row = lane_index() % 4, query = tile_of(own, 0, own_head, {}).row(row);
        const query_totals whole = {row == 0 ? upper.weights : lower.weights,
                                    row == 0 ? upper.gradients : lower.gradients};
        if (row < 2 && query < own.rows.end)
            whole.correct(a.problem, a.statistics, own.sequence, own_head, query);
    }

    __device__ __forceinline__ void run(side_tile own) const
    {
        const gw_range met = OWNS_KEYS ? gw_queries_seeing_any(&p, &own.sequence, own.rows.first, own.rows.end - 1)
                                       : gw_keys_seen_by_any(&p, &own.sequence, own.rows.first, own.rows.end - 1);
        pass_sums sums = {};
        note{own_rows()}.write(own);
        if (met.first < met.end)
            walk(own, {met.first - met.first % DRAW_SPAN, met.end}, sums);
        own = note{own_rows()}.read();
        __syncthreads();
        if constexpr (Shape::FINDS_TOTALS)
            correct_statistics(own, sums.totals);
        else
            write(own, own_rows(), sums.scoring, p.scale, OWNS_KEYS ? a.problem.dk : a.problem.dq, p.head_size);
        if constexpr (OWNS_KEYS)
            write(own, own_rows() + OWN_VALUED, sums.valued, kept_scale(p), a.problem.dv, p.value_size);
    }
};
