/* The loading warp of an attention block: it finds the block's tiles, announces them and loads their operands. */
#pragma once

#include "cuda/sm90/attention_block.cuh"

struct tile_place {
    gw_sequence sequence;
    int head, first_query;
};

/* Tickets number the tiles that exist, sequence by sequence. Within one, the heads go in sections that fit L2, and a
 * section's tiles go longest first, which leaves the short ones to even out the end. */
template <typename Shape>
struct tile_finder {
    const attention_arguments &a;
    /* A block's tickets only rise, so the lanes hold 32 sequences at a time: the tiles of one head up to the end of
     * sequence `window` + lane. */
    int window = -WARP, through = 0;

    static __device__ __forceinline__ int tiles_of(gw_extent queries)
    {
        return static_cast<int>(static_cast<unsigned>(queries.length + Shape::QUERIES - 1) / Shape::QUERIES);
    }

    /* The sequence of a head's tile number `slot`, and the number after its last. False if there is none. */
    __device__ __forceinline__ bool find_sequence(int slot, int &index, int &end)
    {
        const gw_attention_problem &p = a.problem;
        if (!p.queries.offsets && !p.queries.lengths) {
            index = a.tiles_each.into(slot);
            end = (index + 1) * a.tiles_each.value;
            return true;
        }
        const int sequences = static_cast<int>(p.sequences);
        for (int before; (before = __shfl_sync(ALL_LANES, through, WARP - 1)) <= slot;) {
            window += WARP;
            if (window >= sequences)
                return false;
            through = window + lane_index() < sequences ? tiles_of(gw_extent_of(&p.queries, window + lane_index())) : 0;
#pragma unroll
            for (int distance = 1; distance < WARP; distance *= 2) {
                const int lower = __shfl_up_sync(ALL_LANES, through, distance);
                through += lane_index() >= distance ? lower : 0;
            }
            through += before;
        }
        const int owner = __popc(__ballot_sync(ALL_LANES, through <= slot));
        index = window + owner;
        end = __shfl_sync(ALL_LANES, through, owner);
        return true;
    }

    __device__ __forceinline__ bool find(unsigned ticket, tile_place &tile)
    {
        const gw_attention_problem &p = a.problem;
        int index, end;
        if (ticket >= a.tickets || !find_sequence(a.heads.into(static_cast<int>(ticket)), index, end))
            return false;
        tile.sequence = gw_sequence_of(&p, index);
        const int tiles = tiles_of(tile.sequence.queries);
        const unsigned number = ticket - (end - tiles) * p.heads;
        int rank = a.heads.into(static_cast<int>(number));
        tile.head = static_cast<int>(number) - rank * p.heads;
        if (a.section_heads < p.heads) {
            const unsigned first_head = number / (tiles * a.section_heads) * a.section_heads;
            const unsigned heads = min(static_cast<unsigned>(a.section_heads), p.heads - first_head);
            rank = static_cast<int>((number - first_head * tiles) / heads);
            tile.head = static_cast<int>(first_head + (number - first_head * tiles) % heads);
        }
        tile.first_query = (p.causal || p.window_ahead ? tiles - 1 - rank : rank) * Shape::QUERIES;
        return true;
    }

    /* Without a queue, every other round goes backwards, so that the block with the longest tile gets the shortest. */
    __device__ __forceinline__ unsigned draw(unsigned round) const
    {
        if (!a.queue)
            return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
        return gridDim.x + __shfl_sync(ALL_LANES, lane_index() == 0 ? atomicAdd(a.queue, 1) : 0, 0);
    }
};

struct token_source {
    const CUtensorMap &map, &blank_map;
    int channels;
    bool is_blank;
};

template <typename Shape>
struct attention_supplier : attention_cursor<Shape> {
    using attention_cursor<Shape>::a;

    /* A box of `rows` tokens, of which the first `real` are read and the rest are zeros: see map_heads(). */
    template <int SLABS, int SLAB_ROWS>
    static __device__ __forceinline__ void load_tokens(uint32_t to, uint32_t full, const token_source &source, int rows,
                                                       int real, gw_key_place from, int head)
    {
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
            const bool is_blank = (slab > 0 && slab * SLAB >= source.channels) || source.is_blank;
            load_box(to + slab * SLAB_ROWS * SLAB_ROW_BYTES, full, {is_blank ? source.blank_map : source.map},
                     {slab * SLAB, rows - real, from.token + real, head, from.batch});
        }
    }

    /* A lane for each group, and the others for the whole tile. Gives the tile's own steps and highest key. */
    __device__ __forceinline__ void describe(const tile_place &place, int &steps, int &top_key) const
    {
        const gw_attention_problem &p = a.problem;
        const bool is_group = lane_index() < Shape::GROUPS;
        const int first = place.first_query + (is_group ? lane_index() * GROUP_QUERIES : 0);
        const int rows = min(is_group ? GROUP_QUERIES : Shape::QUERIES, place.sequence.queries.length - first);
        const gw_range any = gw_keys_seen_by_any(&p, &place.sequence, first, first + rows - 1);
        const int top = static_cast<int>(static_cast<unsigned>(any.end - 1) / Shape::KEYS);
        const int bottom = static_cast<int>(static_cast<unsigned>(any.first) / Shape::KEYS);
        const int own_steps = rows > 0 && any.first < any.end ? top - bottom + 1 : 0;
        const int tiles_top = __shfl_sync(ALL_LANES, top, WARP - 1);
        const int above = own_steps > 0 ? tiles_top - top : 0;
        steps = __shfl_sync(ALL_LANES, own_steps, WARP - 1);
        top_key = static_cast<int>(static_cast<unsigned>(tiles_top) * Shape::KEYS);

        attention_tile &tile = this->tile();
        const int key = own_steps > 0 ? top * Shape::KEYS : 0;
        if (is_group)
            tile.groups[lane_index()] = {above,
                                         own_steps,
                                         steps - own_steps - above,
                                         key,
                                         gw_keys_seen_by_all(&p, &place.sequence, first, first + rows - 1),
                                         any.end - key,
                                         rows};
        if (lane_index() == 0) {
            tile.sequence = place.sequence;
            tile.head = place.head;
            tile.first_query = first;
            tile.top_key = top_key;
            tile.steps = steps;
            tile.out = static_cast<char *>(p.out.data) + 2 * gw_query_index(&p.out, &place.sequence, first, place.head);
            if constexpr (Shape::ADJUSTS) {
                tile.bias = static_cast<const char *>(p.bias.data) +
                            gw_score_index(&p.bias, place.sequence.index, place.head, first, 0) * a.bias_bytes;
                tile.mask = static_cast<const char *>(p.mask.data) +
                            gw_score_index(&p.mask, place.sequence.index, place.head, first, 0);
                if (Shape::DROPS && gw_drops(&p))
                    tile.stream = gw_dropout_stream_of(&p.dropout, place.sequence.index, place.head);
            }
        }
    }

    __device__ __forceinline__ void load_queries(const tile_place &place, bool wanted) const
    {
        const gw_extent queries = place.sequence.queries;
        wait_for_previous_kernel();
        if (elect_lane()) {
            barrier_expect(this->queries_full(), wanted ? Shape::HEAD_SLABS * Shape::QUERIES * a.slab_bytes : 0);
            if (wanted)
                load_tokens<Shape::HEAD_SLABS, Shape::QUERIES>(
                    this->queries(), this->queries_full(), {a.q_map, a.blank_q_map, a.problem.head_size},
                    Shape::QUERIES, min(Shape::QUERIES, queries.length - place.first_query),
                    {place.sequence.index, queries.start + place.first_query}, place.head);
        }
        __syncwarp();
        admit_next_kernel();
    }

    /* Each lane brings a piece of a paged step. */
    template <int SLABS>
    __device__ __forceinline__ void fill_stage(const CUtensorMap &map, int channels, const gw_sequence &sequence,
                                               int key, int head)
    {
        const uint32_t to = this->stage_data(this->ring.stage);
        const uint32_t full = this->full(this->ring.stage);
        const int bytes = SLABS * Shape::KEYS * a.slab_bytes;
        if (Shape::IS_BARE || a.problem.lookup.kind == GW_CONTIGUOUS) {
            barrier_wait(this->empty(this->ring.stage), this->ring.parity ^ 1);
            wait_for_previous_kernel();
            if (elect_lane()) {
                barrier_expect(full, bytes);
                load_tokens<SLABS, Shape::KEYS>(to, full, {map, a.blank_kv_map, channels}, Shape::KEYS,
                                                min(Shape::KEYS, sequence.keys.length - key),
                                                {sequence.index, sequence.keys.start + key}, head);
            }
        } else {
            wait_for_previous_kernel();
            const int row = lane_index() * a.piece;
            const int real = row < Shape::KEYS ? gw_clamp(sequence.keys.length - key - row, 0, a.piece) : 0;
            const gw_key_place from = real > 0 ? gw_key_place_of(&a.problem, &sequence, key + row) : gw_key_place{};
            barrier_wait(this->empty(this->ring.stage), this->ring.parity ^ 1);
            if (elect_lane())
                barrier_expect(full, bytes);
            __syncwarp();
            if (row < Shape::KEYS)
                load_tokens<SLABS, Shape::KEYS>(to + row * SLAB_ROW_BYTES, full,
                                                {map, a.blank_kv_map, channels, real == 0}, a.piece, real, from, head);
        }
        __syncwarp();
        advance(this->ring, a.stages);
    }

    __device__ __forceinline__ void load_steps(const gw_sequence &sequence, int head, int key, int steps)
    {
#pragma unroll 1
        for (; steps > 0; steps--, key -= Shape::KEYS) {
            fill_stage<Shape::HEAD_SLABS>(a.k_map, a.problem.head_size, sequence, key, head);
            fill_stage<Shape::VALUE_SLABS>(a.v_map, a.problem.value_size, sequence, key, head);
        }
    }

    /* The first warp, which also loads the steps if it is the only one. */
    __device__ __forceinline__ void plan()
    {
        tile_finder<Shape> finder = {a};
        tile_place place;
        if (!a.plans_early)
            wait_for_previous_kernel();
        unsigned ticket = blockIdx.x;
#pragma unroll 1
        for (unsigned round = 1;; round++) {
            const bool found = finder.find(ticket, place);
            if (round == 1)
                await_barriers<Shape>();
            barrier_wait(this->queries_empty(), this->query_ring.parity ^ 1);
            if (!found)
                break;
            int steps, key;
            describe(place, steps, key);
            barrier_arrive(this->noted());
            int head = a.heads_sharing.into(place.head);
            pin(head);
            load_queries(place, steps > 0);
            if constexpr (Shape::SUPPLIERS == 1)
                load_steps(place.sequence, head, key, steps);
            if (a.one_round)
                return;
            this->next_tile();
            ticket = finder.draw(round);
        }
        if (lane_index() < Shape::GROUPS)
            this->tile().groups[lane_index()].steps = NO_MORE_TILES;
        if (lane_index() == 0)
            this->tile().steps = NO_MORE_TILES;
        barrier_arrive(this->noted());
    }

    /* The second warp. Finding a tile takes as long as a step, which would leave short tiles waiting. */
    __device__ __forceinline__ void follow()
    {
        await_barriers<Shape>();
#pragma unroll 1
        for (;; this->next_tile()) {
            barrier_wait(this->noted(), this->query_ring.parity);
            const attention_tile &tile = this->tile();
            const int steps = __shfl_sync(ALL_LANES, tile.steps, 0);
            if (steps == NO_MORE_TILES)
                return;
            const gw_sequence sequence = tile.sequence;
            const int key = tile.top_key;
            int head = a.heads_sharing.into(tile.head);
            pin(head);
            barrier_arrive(this->queries_empty());
            load_steps(sequence, head, key, steps);
            if (a.one_round)
                return;
        }
    }
};
