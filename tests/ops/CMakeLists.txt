godwit_test(op_choice SOURCES test_choice.c USES godwit_ops)
godwit_test(op_validation SOURCES test_validation.c USES godwit_ops)
godwit_test(tuner SOURCES test_tuner.c USES godwit_ops)
