/* Norms and embeddings: both produce a row, normalise it and store it.
 *
 * Work    A block takes a row, and a thread an octet of it, which stays in registers. In a row wider than the block,
 *         the further octets are produced again for each pass.
 * Shared  One partial sum a warp, for each of the two reductions. */
#include "cuda/block.cuh"
#include "cuda/simt/elements.cuh"

namespace
{

constexpr int MAX_THREADS = 512;

/* `produce(row)` gives the function from a column to the row's octet there. */
template <typename Problem, typename Produce>
__device__ __forceinline__ void normalise_row(const Problem &p, gw_norm_kind kind, bool normalises, float *moments,
                                              Produce produce)
{
    __shared__ float partial[2][MAX_THREADS / WARP];
    const int64_t row = blockIdx.x;
    const int64_t own = threadIdx.x * OCTET;
    const int64_t step = blockDim.x * OCTET;
    const bool has_gain = normalises && kind != GW_UNIT_LENGTH;
    const bool is_layer_norm = normalises && kind == GW_LAYER_NORM;
    admit_next_kernel();
    wait_for_previous_kernel();
    if (row >= live_count(p.live_rows, p.rows))
        return;
    const auto octet_at = produce(row);
    const octet held = octet_at(own);
    octet gain = has_gain ? read_octet(p.norm.gain, own, p.width) : octet{};
    octet shift = is_layer_norm ? read_octet(p.norm.shift, own, p.width) : octet{};
    auto sum_of = [&](auto term) {
        float sum = 0;
        for (int64_t column = own; column < p.width; column += step) {
            octet x = column == own ? held : octet_at(column);
#pragma unroll
            for (int i = 0; i < OCTET; i++)
                sum += column + i < p.width ? term(x.values[i]) : 0;
        }
        return sum;
    };

    const float width = static_cast<float>(p.width);
    float sum = is_layer_norm || moments ? block_sum(sum_of([](float x) { return x; }), partial[0]) : 0;
    float mean = is_layer_norm ? sum / width : 0;
    float scale = 1;
    if (normalises || moments) {
        float squares = block_sum(sum_of([=](float x) { return (x - mean) * (x - mean); }), partial[1]);
        if (moments && threadIdx.x == 0) {
            moments[2 * row] = sum;
            moments[2 * row + 1] = squares;
        }
        if (normalises)
            scale = 1 / (has_gain ? sqrtf(squares / width + p.norm.epsilon) : fmaxf(sqrtf(squares), p.norm.epsilon));
    }
    for (int64_t column = own; column < p.width; column += step) {
        octet y = column == own ? held : octet_at(column);
        if (has_gain && column != own)
            gain = read_octet(p.norm.gain, column, p.width);
        if (is_layer_norm && column != own)
            shift = read_octet(p.norm.shift, column, p.width);
#pragma unroll
        for (int i = 0; i < OCTET; i++) {
            float scaled = (y.values[i] - mean) * scale;
            y.values[i] = has_gain ? scaled * gain.values[i] + shift.values[i] : scaled;
        }
        write_octet(p.y, row, column, p.width, y);
    }
}

__global__ void __launch_bounds__(MAX_THREADS) norm(const gw_norm_problem p)
{
    normalise_row(p, p.kind, true, nullptr, [&](int64_t row) {
        return [&p, row](int64_t column) { return read_octet(p.x, row, column, p.width); };
    });
}

template <bool CODED>
__device__ __forceinline__ octet read_entry(const gw_embedding_problem &p, int lookup, int32_t entry, int64_t column)
{
    if constexpr (!CODED)
        return read_octet(p.tables[lookup], entry, column, p.width);
    const gw_row_coding &coding = p.codings[lookup];
    const float scale = coding.scales ? coding.scales[entry] : 1;
    octet values = coding.centre ? read_octet(coding.centre, column, p.width) : octet{};
    add_to(values, read_octet_or_e4m3(p.tables[lookup], entry, column, p.width), scale);
    return values;
}

/* Tables in e4m3 take more registers, which the others are spared. */
template <bool CODED>
__global__ void __launch_bounds__(MAX_THREADS) embedding(const gw_embedding_problem p)
{
    normalise_row(p, GW_LAYER_NORM, p.norm.gain != nullptr, p.y_moments, [&](int64_t row) {
        int32_t entries[GW_MAX_LOOKUPS];
#pragma unroll
        for (int i = 0; i < GW_MAX_LOOKUPS; i++)
            entries[i] = i < p.lookups ? p.indices[i][row] : 0;
        return [&p, entries](int64_t column) {
            octet sum = {};
#pragma unroll
            for (int i = 0; i < GW_MAX_LOOKUPS; i++)
                if (i < p.lookups)
                    add_to(sum, read_entry<CODED>(p, i, entries[i], column), p.scales[i] != 0 ? p.scales[i] : 1);
            return sum;
        };
    });
}

launch_shape block_a_row(int64_t rows, int64_t width)
{
    int64_t threads = gw_round_up(gw_ceil_div(gw_max(width, 1), OCTET), WARP);
    return {dim3(rows), static_cast<int>(gw_min(threads, MAX_THREADS)), 0, 0};
}

} // namespace

gw_status gw_norm_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_norm_problem &problem = call->problem.norm;
    return launch(stream, norm, block_a_row(problem.rows, problem.width), problem, err);
}

gw_status gw_embedding_cuda(const gw_stream *stream, const gw_call *call, gw_error *err)
{
    const gw_embedding_problem &problem = call->problem.embedding;
    bool coded = false;
    for (int i = 0; i < problem.lookups; i++)
        coded |= problem.tables[i].dtype == GW_E4M3 || problem.codings[i].scales || problem.codings[i].centre;
    return launch(stream, coded ? embedding<true> : embedding<false>, block_a_row(problem.rows, problem.width), problem,
                  err);
}
