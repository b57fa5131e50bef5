/* Conversion to FP8: y = x / scale, rounded to the nearest e4m3 value and saturating at 448. NaN stays NaN.
 * <godwit/context.h> has the rules for streams and workspaces. */
#ifndef GODWIT_QUANTIZE_H
#define GODWIT_QUANTIZE_H

#include <godwit/context.h>

/* A stride counts the elements from one row to the next, and is at least the width. This one is exactly that. */
#define GW_PACKED (-1)

typedef enum gw_scaling {
    GW_SCALE_NONE = 0,
    GW_SCALE_TENSOR = 1, /* one FP32 value */
    GW_SCALE_ROW = 2     /* one for each row */
} gw_scaling;

typedef struct gw_quantize_desc {
    size_t size;
    int64_t rows, width; /* where either is 0, nothing is written */
    const void *x;
    void *y;
    int64_t x_stride, y_stride; /* default: GW_PACKED */
    gw_dtype x_dtype;           /* default: GW_F32 */
    gw_scaling scaling;         /* GW_SCALE_TENSOR (default) or GW_SCALE_ROW */
    /* Give one of the two. Static scales are read. Dynamic ones are written: each is the largest finite magnitude over
     * 448, or 1 where that is 0. */
    const float *static_scales;
    float *dynamic_scales;
    void *workspace;
    size_t workspace_bytes;
    void *stream;
} gw_quantize_desc;

GW_API void gw_quantize_desc_init(gw_quantize_desc *desc, size_t size);

/* The bytes that gw_quantize() needs for this descriptor, whose own workspace is not looked at. */
GW_API gw_status gw_quantize_workspace(const gw_context *context, const gw_quantize_desc *desc, size_t *bytes,
                                       gw_error *err);
GW_API gw_status gw_quantize(gw_context *context, const gw_quantize_desc *desc, gw_error *err);

#endif
