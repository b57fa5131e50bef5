#include "models/sentence.h"

#include "models/weights.h"

#include <inttypes.h>

static gw_value dense(gw_graph *g, gw_weight_reader *r, const gw_module *module, gw_value x)
{
    bool projects_residual = module->residual && module->in_width != module->out_width;
    gw_linear_weights linear = gw_read_linear(r, "linear", module->out_width, module->in_width, module->bias);
    gw_linear_weights projection = {0};
    if (projects_residual)
        projection = gw_read_linear(r, "residual", module->out_width, module->in_width, false);
    if (r->status != GW_OK)
        return x;

    gw_value residual = projects_residual ? gw_linear(g, x, &projection) : x;
    gw_value y = gw_activate(g, gw_linear(g, x, &linear), module->activation);
    return module->residual ? gw_add(g, residual, y) : y;
}

static gw_value layer_norm(gw_graph *g, gw_weight_reader *r, const gw_module *module, gw_value x)
{
    const float pytorch_epsilon = 1e-5F;
    gw_norm_weights norm = gw_read_norm(r, "norm", module->in_width, pytorch_epsilon);
    return r->status == GW_OK ? gw_layer_norm(g, x, &norm) : x;
}

gw_status gw_record_recipe(gw_graph *graph, const gw_recipe *recipe, gw_value tokens, int64_t width, gw_value *out,
                           int64_t *parameters, gw_error *err)
{
    gw_value x = gw_pool_tokens(graph, tokens, recipe->pooling, recipe->pooling_count, !recipe->pools_prompt);
    width *= recipe->pooling_count;
    for (int32_t i = 0; i < recipe->module_count; i++) {
        const gw_module *module = &recipe->modules[i];
        if (module->kind == GW_MODULE_NORMALIZE) {
            x = gw_unit_length(graph, x);
            continue;
        }
        if (module->in_width != width)
            return GW_FAIL(err, GW_BAD_FILE, "%s/config.json: the module takes %d columns, but is given %" PRId64,
                           module->dir, module->in_width, width);
        gw_weight_reader reader = {.checkpoint = module->weights, .err = err};
        x = module->kind == GW_MODULE_DENSE ? dense(graph, &reader, module, x) : layer_norm(graph, &reader, module, x);
        GW_TRY(reader.status);
        *parameters += reader.parameters;
        width = module->out_width;
    }
    *out = x;
    return GW_OK;
}
