add_library(plan_fixture STATIC fixture.c reference.c)
target_link_libraries(plan_fixture PUBLIC godwit_plan PkgConfig::CMOCKA)

godwit_test(graph SOURCES test_graph.c USES plan_fixture)
godwit_test(runner SOURCES test_runner.c USES plan_fixture)
