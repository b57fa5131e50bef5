/* A warpgroup of an attention block: 64 queries of each tile, against every step of keys that they can see. */
#pragma once

#include "cuda/sm90/attention_output.cuh"
#include "cuda/sm90/attention_scores.cuh"
#include "cuda/sm90/attention_softmax.cuh"
#include "cuda/sm90/barrier_probe.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/warp_dropout.cuh"

template <typename Shape>
struct attention_group : attention_cursor<Shape> {
    using attention_cursor<Shape>::a;
    using T = typename Shape::T;
    static constexpr int KEYS = Shape::KEYS, GROUPS = Shape::GROUPS;
    /* Whether a short first step has products of its own. Each copy of a step takes time to compile. */
    static constexpr bool NARROWS = Shape::VALUE <= 128 && !Shape::ADJUSTS;

    int group, warp; /* the warp counts within its group */
    /* References, for nvcc 13.0 never finishes with arrays here. */
    lazy_softmax<T, Shape::ADJUSTS> &softmax;
    uint32_t (&weights)[KEYS / 4];
    float (&out)[Shape::VALUE / 2];
    gw_range seen_by_all;
    bool next_ready, second_ready; /* the next two stages, when last looked at */

    /* The groups issue their products in turn, so that one's softmax falls beside another's products. */
    __device__ __forceinline__ void await_turn() const
    {
        if constexpr (GROUPS > 1)
            sync_threads(1 + group, 2 * GROUP);
    }

    __device__ __forceinline__ void pass_turn() const
    {
        if constexpr (GROUPS > 1)
            asm volatile("bar.arrive %0, %1;" ::"r"(group == GROUPS - 1 ? 1 : 2 + group), "n"(2 * GROUP) : "memory");
    }

    __device__ __forceinline__ int await_stage()
    {
        const int stage = this->ring.stage;
        barrier_wait(this->full(stage), this->ring.parity);
        advance(this->ring, a.stages);
        return stage;
    }

    __device__ __forceinline__ void release(int stage) const
    {
        if (elect_lane())
            barrier_arrive(this->empty(stage));
    }

    __device__ __forceinline__ void skip(int steps)
    {
#pragma unroll 1
        for (; steps > 0; steps--) {
            release(await_stage());
            await_turn();
            pass_turn();
            release(await_stage());
        }
    }

    template <int COUNT>
    __device__ __forceinline__ void multiply_keys(float (&scores)[COUNT], int stage) const
    {
        tile_descriptor<SLAB_ROW_BYTES> q(this->queries() + group * GROUP_QUERIES * SLAB_ROW_BYTES);
        const tile_descriptor<SLAB_ROW_BYTES> k(this->stage_data(stage));
        /* Or the compiler would keep all of its descriptors in registers. */
        if constexpr (Shape::ADJUSTS && Shape::HEAD > 64)
            pin(q.low);
        products_begin();
#pragma unroll
        for (int byte = 0; byte < 2 * Shape::HEAD; byte += STEP_BYTES) {
            const int slab = byte / SLAB_ROW_BYTES * SLAB_ROW_BYTES, within = byte % SLAB_ROW_BYTES;
            multiply<T>(scores, q.at(slab * Shape::QUERIES + within), k.at(slab * KEYS + within), byte > 0);
        }
        products_commit();
    }

    template <int WIDTH = KEYS>
    __device__ __forceinline__ void multiply_values(int stage)
    {
        const auto v = tile_descriptor<SLAB_ROW_BYTES>(this->stage_data(stage)).with_slabs(KEYS * SLAB_ROW_BYTES);
        products_begin();
#pragma unroll
        for (int key = 0; key < WIDTH; key += 16)
            multiply_registers<T>(out, weights + key / 4, v.at(key * SLAB_ROW_BYTES), true);
        products_commit();
    }

    __device__ __forceinline__ void finish_values(int stage)
    {
        products_wait<0>();
        pin(out);
        pin(weights);
        release(stage);
    }

    __device__ __forceinline__ void clear_output()
    {
#pragma unroll
        for (int v = 0; v < Shape::VALUE / 2; v++)
            out[v] = 0;
    }

    __device__ __forceinline__ float to_base_2() const
    {
        return Shape::ADJUSTS ? LOG2_E : a.scale_log2;
    }

    __device__ __forceinline__ int warps_row() const
    {
        return group * GROUP_QUERIES + warp * WARP_QUERIES;
    }

    __device__ __forceinline__ score_adjuster<KEYS> adjuster() const
    {
        /* Pinned, or the compiler would hoist its addresses out of the loop, into registers that are not there. */
        int row = warps_row(), lane = lane_index();
        pin(row);
        pin(lane);
        return {a, this->tile(), this->shared, row, lane};
    }

    __device__ __forceinline__ bool must_hide(int key, int width) const
    {
        return key + width > seen_by_all.end || key < seen_by_all.first;
    }

    __device__ __forceinline__ visible_scores visible_from(int key) const
    {
        visible_scores visible;
        visible.find(a.problem, this->tile().sequence, this->tile().first_query + warps_row() + lane_index() / 4, key);
        return visible;
    }

    /* Once the product with the keys is done. */
    template <int COUNT>
    __device__ __forceinline__ void take_scores(float (&scores)[COUNT], int stage, int key, bool is_last)
    {
        pin(scores);
        release(stage);
        if (is_last)
            barrier_arrive(this->queries_empty());
        if constexpr (Shape::ADJUSTS) {
            adjuster().adjust(scores, key);
            if (!is_last)
                adjuster().fetch(key - KEYS);
        }
    }

    /* After the softmax, whose sums keep every weight. */
    __device__ __forceinline__ void drop_weights(int key)
    {
        if (!Shape::DROPS || __builtin_expect(!gw_drops(&a.problem), 1))
            return;
        int lane = lane_index();
        pin(lane);
        for_each_draw<KEYS / 2>(a.problem.dropout, this->tile().stream,
                                this->tile().first_query + warps_row() + lane / 4, key + lane % 4 * 2,
                                [&](int v, bool keeps) {
                                    if (!keeps)
                                        weights[v / 2] &= v % 2 == 0 ? 0xFFFF0000U : 0xFFFFU;
                                });
    }

    /* A look at a barrier takes a hundred clocks, which the softmax can hide. */
    __device__ __forceinline__ void look_ahead()
    {
        ring_position second = this->ring;
        advance(second, a.stages);
        next_ready = barrier_is_open(this->full(this->ring.stage), this->ring.parity);
        second_ready = barrier_is_open(this->full(second.stage), second.parity);
    }

    /* The highest step, of which the group sees only the first WIDTH keys. */
    template <int WIDTH>
    __device__ __forceinline__ void first_step(int key, bool is_last)
    {
        float scores[WIDTH / 2];
        barrier_wait(this->queries_full(), this->query_ring.parity);
        const int stage = await_stage();
        await_turn();
        multiply_keys(scores, stage);
        pass_turn();
        const bool hides = must_hide(key, WIDTH);
        const visible_scores visible = hides ? visible_from(key) : visible_scores{};
        products_wait<0>();
        take_scores(scores, stage, key, is_last);
        if (hides)
            visible.hide_others(scores);
        look_ahead();
        softmax.start(scores, to_base_2(), a.exact_peaks, weights);
#pragma unroll
        for (int i = WIDTH / 4; i < KEYS / 4; i++)
            weights[i] = 0;
        drop_weights(key);
    }

    __device__ __forceinline__ void next_step(int key, bool is_last)
    {
        float scores[KEYS / 2];
        const ring_position values = this->ring;
        advance(this->ring, a.stages);
        const ring_position keys = this->ring;
        advance(this->ring, a.stages);
        if (__builtin_expect(!__all_sync(ALL_LANES, next_ready && second_ready), 0)) {
            barrier_wait(this->full(values.stage), values.parity);
            barrier_wait(this->full(keys.stage), keys.parity);
        }
        pin(weights);
        pin(out);
        await_turn();
        multiply_keys(scores, keys.stage);
        multiply_values(values.stage);
        pass_turn();
        products_wait<1>();
        take_scores(scores, keys.stage, key, is_last);
        if (__builtin_expect(must_hide(key, KEYS), 0))
            visible_from(key).hide_others(scores);
        look_ahead();
        finish_values(values.stage);
        softmax.weigh(scores, to_base_2(), a.exact_peaks, weights, out);
        drop_weights(key);
    }

    __device__ __forceinline__ void take_tile(const group_plan &plan, int steps)
    {
        const int above = uniform(plan.steps_above), width = uniform(plan.width);
        int key = uniform(plan.key);
        seen_by_all = {uniform(plan.seen_by_all.first), uniform(plan.seen_by_all.end)};
        if constexpr (Shape::ADJUSTS) {
            wait_for_previous_kernel();
            adjuster().fetch(key);
        }
        skip(above);
        if (NARROWS && width <= KEYS / 2)
            first_step<NARROWS ? KEYS / 2 : KEYS>(key, steps == 1);
        else
            first_step<KEYS>(key, steps == 1);
        clear_output();
#pragma unroll 1
        for (int left = steps - 1; left > 0; left--)
            next_step(key -= KEYS, left == 1);

        const int values = this->ring.stage;
        if (!__all_sync(ALL_LANES, next_ready))
            barrier_wait(this->full(values), this->ring.parity);
        advance(this->ring, a.stages);
        pin(weights);
        pin(out);
        if (GROUPS == 1 && NARROWS && width <= KEYS / 2 && steps == 1)
            multiply_values<KEYS / 2>(values);
        else
            multiply_values(values);
        const output_rows<T> rows(a.problem, this->tile(), warps_row() + lane_index() / 4);
        float shares[2];
        end_rows<Shape::IS_BARE>(a.problem, this->tile(), warps_row() + lane_index() / 4, softmax, shares);
        if constexpr (Shape::DROPS) {
            shares[0] *= kept_scale(a.problem);
            shares[1] *= kept_scale(a.problem);
        }
        finish_values(values);
        rows.store(out, shares);
    }

    /* The group has no queries in this tile, or they see no key. */
    __device__ __forceinline__ void pass_tile(const group_plan &plan)
    {
        barrier_wait(this->queries_full(), this->query_ring.parity);
        barrier_arrive(this->queries_empty());
        if (uniform(plan.rows) > 0) {
            const float zeros[Shape::VALUE / 2] = {};
            float shares[2];
            softmax.clear();
            end_rows<Shape::IS_BARE>(a.problem, this->tile(), warps_row() + lane_index() / 4, softmax, shares);
            output_rows<T>(a.problem, this->tile(), warps_row() + lane_index() / 4).store(zeros, {0, 0});
        }
    }

    static __device__ __forceinline__ int uniform(int value)
    {
        return __shfl_sync(ALL_LANES, value, 0);
    }

    __device__ __forceinline__ void run()
    {
        await_barriers<Shape>();
        if (group == GROUPS - 1)
            pass_turn();
#pragma unroll 1
        for (;; this->next_tile()) {
            barrier_wait(this->noted(), this->query_ring.parity);
            const group_plan &plan = this->tile().groups[group];
            const int steps = uniform(plan.steps), below = uniform(plan.steps_below);
            if (steps == NO_MORE_TILES)
                break;
            if (steps > 0)
                take_tile(plan, steps);
            else
                pass_tile(plan);
            skip(below);
            if (a.one_round)
                break;
        }
        if (group == 0)
            await_turn();
        wait_for_previous_kernel();
        if (!Shape::IS_BARE && !a.one_round)
            clear_padding(a.problem, (group * 4 + warp) * gridDim.x + blockIdx.x, gridDim.x * GROUPS * 4);
    }
};
