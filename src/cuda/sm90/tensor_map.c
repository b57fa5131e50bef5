#include "cuda/sm90/tensor_map.h"

#include "problem/sm90_shapes.h"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <pthread.h>

static PFN_cuTensorMapEncodeTiled_v12000 encode_tiled;

/* Through the runtime, so that nothing links the driver's library and the binary loads without one. */
static void find_encoder(void)
{
    enum { CUDA_12_0 = 12000 };
    if (cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", (void **)&encode_tiled, CUDA_12_0, cudaEnableDefault,
                                         NULL) != cudaSuccess)
        encode_tiled = NULL;
}

gw_status gw_swizzled_map(CUtensorMap *map, const void *data, gw_dtype dtype, int row_bytes, const gw_axis *axes,
                          int rank, gw_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_encoder);
    if (!encode_tiled)
        return GW_FAIL(err, GW_DEVICE_FAULT, "the NVIDIA driver lacks cuTensorMapEncodeTiled: upgrade it");

    int size = gw_dtype_size(dtype);
    cuuint64_t extents[GW_MAX_AXES];
    cuuint64_t strides[GW_MAX_AXES];
    cuuint32_t box[GW_MAX_AXES];
    const cuuint32_t steps[GW_MAX_AXES] = {1, 1, 1, 1, 1};
    for (int i = 0; i < rank; i++) {
        extents[i] = (cuuint64_t)axes[i].extent;
        strides[i] = (cuuint64_t)(axes[i].stride * size);
        box[i] = (cuuint32_t)axes[i].box;
    }
    static const CUtensorMapDataType by_size[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                                  [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                                  [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32};
    CUtensorMapSwizzle swizzle = row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
    /* A matrix that only passes through the L2 streams 1% faster in pieces of 256 bytes. */
    bool is_streamed = rank == 2 && axes[0].extent * axes[1].extent * size > (160 << 20);
    CUtensorMapL2promotion pieces =
        is_streamed ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    CUresult result = encode_tiled(map, by_size[size], (cuuint32_t)rank, (void *)data, extents, strides + 1, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, pieces, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        return GW_FAIL(err, GW_DEVICE_FAULT, "the NVIDIA driver refused a tensor map (error %d)", (int)result);
    return GW_OK;
}

gw_status gw_tensor_map(CUtensorMap *map, const void *data, gw_dtype dtype, const gw_axis *axes, int rank,
                        gw_error *err)
{
    return gw_swizzled_map(map, data, dtype, axes[0].box * gw_dtype_size(dtype), axes, rank, err);
}

gw_status gw_slab_map(CUtensorMap *map, gw_matrix matrix, int64_t rows, int64_t columns, int box_rows, gw_error *err)
{
    const gw_axis axes[] = {{columns, 1, GW_SM90_SLAB_BYTES / gw_dtype_size(matrix.dtype)},
                            {rows, matrix.stride, box_rows}};
    return gw_tensor_map(map, matrix.data, matrix.dtype, axes, GW_COUNT(axes), err);
}
