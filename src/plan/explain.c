/* Reports which kernels a batch would run, and why not the others. */
#include "plan/plan.h"

static void report_launch(const gw_device *device, const gw_launch *launch, int64_t step, gw_kernel_report_fn report,
                          void *user)
{
    char problem[256], tactic[128];
    launch->op->describe(&launch->call.problem, problem, sizeof problem);
    gw_tactic_describe(launch->call.tactic, tactic, sizeof tactic);
    for (const gw_kernel *kernel = launch->op->kernels; kernel->name; kernel++) {
        gw_kernel_report row = {.step = step, .op = launch->op->name, .problem = problem, .kernel = kernel->name};
        const char *reason = gw_kernel_declines(kernel, device, &launch->call.problem);
        if (kernel == launch->kernel)
            row.chosen = tactic;
        else
            row.declined = reason ? reason : "is expected to be slower";
        report(user, &row);
    }
}

static gw_status greedy_bucket(const gw_graph *graph, int64_t sequences, int64_t tokens, gw_bucket *out, gw_error *err)
{
    enum { STEPS = 64 };
    const bool encodes = graph->outputs[GW_HIDDEN_STATES] != 0, hears = graph->window.frames > 0;
    const int64_t packed = hears ? tokens : tokens - sequences;
    GW_TRY(gw_decoder_bucket_for(sequences, encodes ? tokens : 0, encodes ? 0 : packed, out, err));
    if (hears)
        gw_bucket_add_readout(out, &(gw_readout){.count = (int32_t)sequences});
    const gw_search_shape shape = {.beams = 1,
                                   .length = STEPS + (int32_t)(encodes ? 1 : tokens / sequences),
                                   .vocabulary = (int32_t)gw_graph_output_width(graph, GW_NEXT_TOKEN_LOGITS)};
    gw_bucket_add_search(out, shape, STEPS);
    return GW_OK;
}

/* Numbers the launches from *step on, and advances it. */
static gw_status report_bucket(const gw_graph *graph, gw_bucket bucket, int64_t *step, gw_kernel_report_fn report,
                               void *user, gw_error *err)
{
    gw_plan *plan;
    GW_TRY(gw_plan_create(graph, bucket, &plan, err));
    for (int32_t i = 0; i < plan->launch_count; i++)
        report_launch(&graph->device, &plan->launches[i], (*step)++, report, user);
    gw_plan_destroy(plan);
    return GW_OK;
}

gw_status gw_graph_explain(const gw_graph *graph, gw_output output, int64_t sequences, int64_t tokens,
                           gw_kernel_report_fn report, void *user, gw_error *err)
{
    gw_bucket bucket;
    int64_t step = 0;
    GW_TRY(gw_graph_require_output(graph, output, err));
    GW_TRY(gw_bucket_for(output, sequences, gw_max(tokens, sequences * graph->window.tokens), &bucket, err));
    if (graph->window.frames)
        GW_TRY(report_bucket(graph, gw_encoder_bucket_for(0, (int32_t)sequences, graph->window.tokens), &step, report,
                             user, err));
    if (output == GW_NEXT_TOKEN_LOGITS)
        GW_TRY(greedy_bucket(graph, sequences, tokens, &bucket, err));
    return report_bucket(graph, bucket, &step, report, user, err);
}
