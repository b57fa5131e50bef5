godwit_test(gemm_plan SOURCES test_gemm_plan.c USES godwit_calls test_scratch)
godwit_test(tactic_file SOURCES test_tactic_file.c USES godwit_calls test_scratch)
target_compile_definitions(test_tactic_file PRIVATE STORED_FILES="${CMAKE_CURRENT_SOURCE_DIR}")
godwit_test(attention_call SOURCES test_attention.c USES godwit_calls)
