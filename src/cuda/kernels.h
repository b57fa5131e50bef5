/* The launchers of the CUDA kernels. Each expects a problem that its row in ops/ has accepted. */
#pragma once

#include "problem/problem.h"

GW_BEGIN_C

gw_kernel_fn gw_gemm_sm90_dense, gw_gemm_sm90_dense_split, gw_gemm_sm90_resident, gw_gemm_sm90_split,
    gw_gemm_sm90_tf32x3, gw_gemm_cuda_simt;
gw_kernel_fn gw_attention_sm90, gw_attention_mma_tf32x3, gw_attention_cuda_simt, gw_beam_attention_cuda;
gw_kernel_fn gw_attention_mma_decode;
gw_kernel_fn gw_norm_cuda, gw_embedding_cuda, gw_pool_cuda, gw_elementwise_cuda;
gw_kernel_fn gw_gemm_mma_dense, gw_gemm_mma_split, gw_quantize_cuda;
gw_kernel_fn gw_merge_cuda, gw_start_statistics_cuda;
gw_kernel_fn gw_search_cuda;
gw_kernel_fn gw_log_mel_cuda, gw_unfold_cuda, gw_probability_cuda;

GW_END_C
