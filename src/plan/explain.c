/* Reports which kernels a batch would run, and why not the others. */
#include "plan/plan.h"

#include "ops/rows.h"

typedef struct reporter {
    gw_kernel_report_fn report;
    void *user;
    int64_t step;
} reporter;

static bool is_tuned(const gw_graph *graph, const gw_launch *launch)
{
    if (launch->op != &gw_gemm_op)
        return false;
    const gw_gemm_key key = gw_gemm_key_of(&launch->call.problem.gemm);
    gw_tuned tuned;
    return gw_tactics_recall(&graph->preferences.tactics, &key, &tuned) && tuned.kernel == launch->kernel;
}

static void report_launch(const gw_graph *graph, const gw_launch *launch, const reporter *to)
{
    const gw_device *device = &graph->device;
    char problem[256], tactic[128];
    launch->op->describe(&launch->call.problem, problem, sizeof problem);
    gw_tactic_describe(launch->call.tactic, tactic, sizeof tactic);
    if (is_tuned(graph, launch))
        gw_text_append(tactic, sizeof tactic, "%stuned", tactic[0] ? ", " : "");
    for (const gw_kernel *kernel = launch->op->kernels; kernel->name; kernel++) {
        gw_kernel_report row = {.step = to->step, .op = launch->op->name, .problem = problem, .kernel = kernel->name};
        const char *reason = gw_kernel_declines(kernel, device, &launch->call.problem);
        if (kernel == launch->kernel)
            row.chosen = tactic;
        else
            row.declined = reason ? reason : "is expected to be slower";
        to->report(to->user, &row);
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

static gw_status visit_bucket(const gw_graph *graph, gw_bucket bucket, gw_plan_visitor visit, void *context,
                              gw_error *err)
{
    gw_plan *plan;
    GW_TRY(gw_plan_create(graph, bucket, &plan, err));
    const gw_status status = visit(context, plan, err);
    gw_plan_destroy(plan);
    return status;
}

gw_status gw_graph_visit_plans(const gw_graph *graph, gw_output output, int64_t sequences, int64_t tokens,
                               gw_plan_visitor visit, void *context, gw_error *err)
{
    gw_bucket bucket;
    GW_TRY(gw_graph_require_output(graph, output, err));
    GW_TRY(gw_bucket_for(output, sequences, gw_max(tokens, sequences * graph->window.tokens), &bucket, err));
    if (graph->window.frames)
        GW_TRY(visit_bucket(graph, gw_encoder_bucket_for(0, (int32_t)sequences, graph->window.tokens), visit, context,
                            err));
    if (output == GW_NEXT_TOKEN_LOGITS)
        GW_TRY(greedy_bucket(graph, sequences, tokens, &bucket, err));
    return visit_bucket(graph, bucket, visit, context, err);
}

static gw_status report_plan(void *context, const gw_plan *plan, gw_error *err)
{
    (void)err;
    reporter *to = context;
    for (int32_t i = 0; i < plan->launch_count; i++, to->step++)
        report_launch(plan->graph, &plan->launches[i], to);
    return GW_OK;
}

gw_status gw_graph_explain(const gw_graph *graph, gw_output output, int64_t sequences, int64_t tokens,
                           gw_kernel_report_fn report, void *user, gw_error *err)
{
    return gw_graph_visit_plans(graph, output, sequences, tokens, report_plan, &(reporter){report, user, 0}, err);
}
