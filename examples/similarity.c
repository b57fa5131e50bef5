/* Prints the cosine similarity of two texts.
 *
 *     cc similarity.c $(pkg-config --cflags --libs godwit godwit-io) -lm -o similarity
 *     ./similarity sentence-transformers/all-MiniLM-L6-v2 "A bird flies south." "The godwit migrates." */
#include <godwit/godwit.h>
#include <godwit/hub.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static double dot(const float *a, const float *b, size_t width)
{
    double sum = 0;
    for (size_t i = 0; i < width; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static gw_status print_similarity(const gw_model *model, gw_session *session, const char *first, const char *second,
                                  gw_error *err)
{
    gw_model_info info = {.size = sizeof info};
    gw_model_describe(model, &info);
    size_t width = (size_t)info.embedding_size;
    float *vectors = malloc(2 * width * sizeof *vectors);
    if (!vectors) {
        snprintf(err->reason, sizeof err->reason, "out of memory");
        return GW_NO_MEMORY;
    }

    gw_input inputs[] = {{.text = first, .text_size = strlen(first)}, {.text = second, .text_size = strlen(second)}};
    gw_request request;
    gw_request_init(&request, sizeof request);
    request.inputs = inputs;
    request.count = 2;
    gw_status status = gw_embed(session, &request, vectors, 2 * width, err);
    if (status == GW_OK) {
        const float *a = vectors, *b = vectors + width;
        printf("%.4f\n", dot(a, b, width) / sqrt(dot(a, a, width) * dot(b, b, width)));
    }
    free(vectors);
    return status;
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fputs("usage: similarity MODEL TEXT TEXT\n", stderr);
        return 2;
    }
    char folder[4096];
    gw_model *model = NULL;
    gw_session *session = NULL;
    gw_error err;
    int failed = gw_hub_resolve(argv[1], NULL, folder, sizeof folder, &err) ||
                 gw_model_open(folder, NULL, &model, &err) || gw_session_create(model, NULL, &session, &err) ||
                 print_similarity(model, session, argv[2], argv[3], &err);
    if (failed)
        fprintf(stderr, "%s\n", err.reason);
    gw_session_destroy(session);
    gw_model_close(model);
    return failed;
}
