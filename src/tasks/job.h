/* A request, with its defaults resolved and its inputs checked. */
#pragma once

#include "tasks/model.h"

#include <godwit/encoder.h>

typedef struct gw_job {
    const gw_model *model;
    gw_request request;
    gw_output output;
    const gw_input *query; /* when reranking; else NULL */

    const char *prompt; /* never NULL */
    size_t prompt_size;
    int32_t max_tokens; /* of a text */
    bool has_texts;
    int64_t id_count; /* of all the inputs that are ids */
} gw_job;

gw_status gw_job_prepare(const gw_model *model, gw_output output, const gw_input *query, const gw_request *request,
                         gw_job *job, gw_error *err);

/* The tokens of an input that is ids, once it is joined to the query. */
int64_t gw_job_joined_length(const gw_job *job, const gw_input *input);

/* Whether every id has a row in the model's tables. `type_ids` may be NULL. */
gw_status gw_check_ids(const gw_model *model, const int32_t *ids, const int32_t *type_ids, size_t count, gw_error *err);

/* The same for a list that must not be empty, nor pass the model's limit. */
gw_status gw_check_id_list(const gw_model *model, const char *name, const int32_t *ids, size_t count, gw_error *err);

bool gw_all_finite(const float *values, size_t count);
gw_status gw_check_room(size_t capacity, size_t rows, size_t width, gw_error *err);
gw_status gw_check_finite(const gw_model *model, const float *results, size_t count, gw_error *err);

/* Puts "input 3" or "document 3" before the reason. */
void gw_job_blame(const gw_job *job, size_t index, gw_error *err);
