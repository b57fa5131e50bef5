/* Records the modules that sentence-transformers runs after the Transformer. */
#pragma once

#include "formats/recipe.h"
#include "plan/graph.h"

/* Pools `tokens`, of `width` columns, and applies the recipe's modules. Their weights are added to *parameters. */
gw_status gw_record_recipe(gw_graph *graph, const gw_recipe *recipe, gw_value tokens, int64_t width, gw_value *out,
                           int64_t *parameters, gw_error *err);
