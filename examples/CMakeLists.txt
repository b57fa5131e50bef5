# Builds the C example against an installed Godwit, as a user's project would.
cmake_minimum_required(VERSION 3.16)
project(godwit_examples LANGUAGES C)

find_package(godwit REQUIRED)

add_executable(similarity similarity.c)
target_link_libraries(similarity PRIVATE godwit::godwit godwit::io m)
