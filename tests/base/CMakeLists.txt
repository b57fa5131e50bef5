godwit_test(device SOURCES test_device.c USES godwit_base)
godwit_test(status SOURCES test_status.c USES godwit_base)
