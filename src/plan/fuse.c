/* Turns a graph's nodes into as few steps as its kernels allow. */
#include "base/memory.h"
#include "ops/gemm.h"
#include "plan/steps.h"

static void count_readers(gw_graph *graph)
{
    gw_node *nodes = graph->nodes;
    for (int output = 0; output < GW_OUTPUTS; output++)
        nodes[graph->outputs[output]].readers++;
    for (int32_t number = graph->node_count - 1; number > 0; number--) {
        if (nodes[number].readers > 0) {
            nodes[nodes[number].x].readers++;
            nodes[nodes[number].addend].readers++;
        }
    }
}

/* Whether a step is of this kind, and could go on to compute its only reader. */
static bool is_open(const gw_graph *graph, int32_t number, gw_step_kind kind)
{
    const gw_step *step = &graph->steps[number];
    return step->kind == kind && graph->nodes[number].readers == 1 && !step->addend && !step->norm;
}

static gw_step take(gw_graph *graph, int32_t number)
{
    gw_step step = graph->steps[number];
    graph->steps[number] = (gw_step){0};
    return step;
}

static gw_step begin(const gw_graph *graph, const gw_node *node, gw_step_kind kind)
{
    return (gw_step){.kind = kind,
                     .x = node->x,
                     .addend = node->addend,
                     .width = node->width,
                     .dtype = node->pooled ? GW_F32 : graph->dtype,
                     .pooled = node->pooled,
                     .stack = node->stack,
                     .node = node};
}

/* Hopper's kernel for many rows takes an activation or a residual, and a convolution has too many rows for the others.
 */
static bool takes_residual(const gw_graph *graph, int32_t number)
{
    const gw_step *step = &graph->steps[number];
    return is_open(graph, number, GW_STEP_GEMM) &&
           (step->activation == GW_IDENTITY || graph->steps[step->x].kind != GW_STEP_UNFOLD);
}

static gw_step fuse_add(gw_graph *graph, const gw_node *node)
{
    /* The later operand first, so that the other is not kept waiting in memory for it. */
    const int32_t operands[2] = {(int32_t)gw_max(node->x, node->addend), (int32_t)gw_min(node->x, node->addend)};
    if (is_open(graph, node->x, GW_STEP_EMBEDDING) && is_open(graph, node->addend, GW_STEP_EMBEDDING) &&
        graph->steps[node->x].lookup_count + graph->steps[node->addend].lookup_count <= GW_MAX_LOOKUPS) {
        gw_step step = take(graph, node->x), other = take(graph, node->addend);
        for (int i = 0; i < other.lookup_count; i++)
            step.lookups[step.lookup_count++] = other.lookups[i];
        return step;
    }
    for (int i = 0; i < 2; i++) {
        if (takes_residual(graph, operands[i]) || is_open(graph, operands[i], GW_STEP_ELEMENTWISE)) {
            gw_step step = take(graph, operands[i]);
            step.addend = operands[1 - i];
            return step;
        }
    }
    return begin(graph, node, GW_STEP_ELEMENTWISE);
}

static gw_step fuse_node(gw_graph *graph, const gw_node *node)
{
    gw_step step = {0};
    switch (node->kind) {
    case GW_NODE_LOOKUP:
        step = begin(graph, node, GW_STEP_EMBEDDING);
        step.lookups[step.lookup_count++] = &node->lookup;
        break;
    case GW_NODE_LAYER_NORM:
        step = is_open(graph, node->x, GW_STEP_EMBEDDING) && !node->norm.rms ? take(graph, node->x)
                                                                             : begin(graph, node, GW_STEP_NORM);
        step.norm = &node->norm;
        break;
    case GW_NODE_ACTIVATE:
        step = is_open(graph, node->x, GW_STEP_GEMM) && graph->steps[node->x].activation == GW_IDENTITY
                   ? take(graph, node->x)
                   : begin(graph, node, GW_STEP_ELEMENTWISE);
        step.activation = node->activation;
        break;
    case GW_NODE_GATE:
        step = begin(graph, node, GW_STEP_ELEMENTWISE);
        step.activation = node->activation;
        step.gated = true;
        break;
    case GW_NODE_ADD:
        return fuse_add(graph, node);
    case GW_NODE_LINEAR:
        return begin(graph, node, GW_STEP_GEMM);
    case GW_NODE_ATTENTION:
        return begin(graph, node, GW_STEP_ATTENTION);
    case GW_NODE_CROSS_ATTENTION:
        return begin(graph, node, GW_STEP_CROSS_ATTENTION);
    case GW_NODE_UNFOLD:
        return begin(graph, node, GW_STEP_UNFOLD);
    case GW_NODE_CHOICE:
        return begin(graph, node, GW_STEP_CHOICE);
    case GW_NODE_POOL:
        return begin(graph, node, GW_STEP_POOL);
    case GW_NODE_UNIT_LENGTH:
        return begin(graph, node, GW_STEP_NORM);
    }
    return step;
}

static bool handles_moments(const gw_graph *graph, const gw_step *step)
{
    if (step->kind != GW_STEP_GEMM || step->pooled)
        return false;
    const int64_t k = graph->steps[step->x].width;
    /* Folding changes how weights round. So that a CPU rounds them as Hopper does, it folds too. */
    if (graph->mimics_gpu || (graph->device.kind == GW_CPU && graph->weight_form == GW_WEIGHTS_ROUNDED))
        return true;
    if (!gw_holds_e4m3(graph, step))
        return gw_gemm_folds_norms(&graph->device, step->dtype, step->width, k);
    return gw_gemm_folds_norms_into_e4m3(&graph->device, step->dtype, step->width, k);
}

/* A gain would change weights that are to stay as the checkpoint rounded them. */
static bool keeps_stored_weights(const gw_graph *graph, const gw_step *gemm)
{
    return graph->weight_form == GW_WEIGHTS_AS_STORED && gw_holds_e4m3(graph, gemm);
}

static void classify_readers(gw_graph *graph)
{
    gw_step *steps = graph->steps;
    for (int output = 0; output < GW_OUTPUTS; output++)
        steps[graph->outputs[output]].has_plain_reader = true;
    for (int32_t number = 1; number < graph->step_count; number++) {
        const gw_step *step = &steps[number];
        /* The vocabulary's layer is left as it is stored, for it is often the embedding table too. */
        bool folds = handles_moments(graph, step) && number != graph->outputs[GW_NEXT_TOKEN_LOGITS];
        steps[step->x].has_plain_reader |= !folds || keeps_stored_weights(graph, step);
        /* An addend's shift goes into the bias, which an activation would bend. */
        steps[step->addend].has_plain_reader |= !folds || step->activation != GW_IDENTITY;
        steps[step->x].has_narrow_reader |= step->kind != GW_STEP_POOL;
        steps[step->addend].has_narrow_reader = true;
    }
}

static bool is_foldable_norm(const gw_graph *graph, const gw_step *step)
{
    const gw_step *writer = &graph->steps[step->x];
    return step->kind == GW_STEP_NORM && step->norm && !step->has_plain_reader &&
           (handles_moments(graph, writer) || (writer->kind == GW_STEP_EMBEDDING && !writer->norm));
}

/* Points an operand that is a foldable norm at that norm's input, and returns the norm. */
static const gw_norm_weights *fold_operand(gw_graph *graph, int32_t *operand)
{
    const gw_step *norm = &graph->steps[*operand];
    if (!is_foldable_norm(graph, norm))
        return NULL;
    *operand = norm->x;
    graph->steps[norm->x].leaves_moments = true;
    return norm->norm;
}

/* A layer norm between GEMMs needs no kernel: its input's writer leaves row moments, and its readers do the rest. */
static void fold_norms(gw_graph *graph)
{
    /* Backwards, so that a norm is dropped only after all its readers have passed it by. */
    for (int32_t number = graph->step_count - 1; number > 0; number--) {
        gw_step *step = &graph->steps[number];
        if (step->kind == GW_STEP_GEMM) {
            step->x_norm = fold_operand(graph, &step->x);
            step->addend_norm = fold_operand(graph, &step->addend);
        } else if (is_foldable_norm(graph, step)) {
            *step = (gw_step){0};
        }
    }
}

/* Logits are never rounded to 16 bits. Whatever the vocabulary, their rows start on multiples of 16 bytes. */
static void widen_next_token_logits(gw_graph *graph)
{
    const int32_t number = graph->outputs[GW_NEXT_TOKEN_LOGITS];
    gw_step *head = &graph->steps[number];
    if (!is_open(graph, number, GW_STEP_GEMM))
        return;
    head->dtype = GW_F32;
    head->padding = (int32_t)(gw_round_up(head->width, 4) - head->width);
}

/* What all of a vocabulary's rows have in common can dwarf their differences, which are all that decides the next
 * token: rounding GPT-2's rows whole doubles its perplexity. So only the differences are rounded, and a step adds the
 * product with the common part. */
static void centre_vocabulary(gw_graph *graph)
{
    const int32_t number = graph->outputs[GW_NEXT_TOKEN_LOGITS];
    gw_step *head = &graph->steps[number];
    if (graph->weight_form != GW_WEIGHTS_ROUNDED || !is_open(graph, number, GW_STEP_GEMM) ||
        !gw_holds_e4m3(graph, head) || head->activation != GW_IDENTITY)
        return;
    head->centred = true;
    graph->outputs[GW_NEXT_TOKEN_LOGITS] = graph->step_count;
    graph->steps[graph->step_count++] = (gw_step){.kind = GW_STEP_ELEMENTWISE,
                                                  .x = number,
                                                  .addend = head->x,
                                                  .width = head->width,
                                                  .dtype = head->dtype,
                                                  .stack = head->stack,
                                                  .padding = head->padding,
                                                  .restores_centre = true};
}

/* A norm that only pooling and outputs read writes FP32 at no cost. Any other output needs a step to convert it. */
static void widen_outputs(gw_graph *graph)
{
    for (int32_t number = 1; number < graph->step_count; number++)
        if (graph->steps[number].kind == GW_STEP_NORM && !graph->steps[number].has_narrow_reader)
            graph->steps[number].dtype = GW_F32;
    for (int output = 0; output < GW_OUTPUTS; output++) {
        int32_t number = graph->outputs[output];
        if (number && graph->steps[number].dtype != GW_F32) {
            graph->outputs[output] = graph->step_count;
            graph->steps[graph->step_count++] = (gw_step){.kind = GW_STEP_ELEMENTWISE,
                                                          .x = number,
                                                          .width = graph->steps[number].width,
                                                          .dtype = GW_F32,
                                                          .stack = graph->steps[number].stack};
        }
    }
}

/* A window is encoded once, and decoded many times. */
static void keep_sources(gw_graph *graph)
{
    for (int32_t number = 1; graph->window.frames && number < graph->step_count; number++) {
        const int32_t writer = graph->steps[number].addend;
        gw_step *source = &graph->steps[writer];
        if (graph->steps[number].kind != GW_STEP_CROSS_ATTENTION || source->kept)
            continue;
        source->kept = true;
        source->kept_before = graph->place_bytes;
        graph->place_bytes +=
            gw_round_up(graph->window.tokens * source->width * gw_dtype_size(source->dtype), GW_PLACEMENT_ALIGNMENT);
        graph->last_kept = (int32_t)gw_max(graph->last_kept, writer);
    }
}

gw_status gw_graph_fuse(gw_graph *graph, gw_error *err)
{
    graph->steps = gw_alloc((size_t)graph->node_count + GW_OUTPUTS, sizeof *graph->steps);
    if (!graph->steps)
        return GW_OUT_OF_MEMORY(err);
    graph->step_count = graph->node_count;
    count_readers(graph);
    for (int32_t number = 1; number < graph->node_count; number++)
        if (graph->nodes[number].readers > 0)
            graph->steps[number] = fuse_node(graph, &graph->nodes[number]);
    classify_readers(graph);
    fold_norms(graph);
    widen_next_token_logits(graph);
    centre_vocabulary(graph);
    widen_outputs(graph);
    keep_sources(graph);
    return GW_OK;
}
