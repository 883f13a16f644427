add_executable(write_models write_models.cpp)
target_link_libraries(write_models PRIVATE llama)
millrace_use_llama_internals(write_models)
target_include_directories(write_models SYSTEM PRIVATE ${MILLRACE_LLAMA_SOURCE}/tests ${MILLRACE_LLAMA_SOURCE}/common
                           ${MILLRACE_LLAMA_SOURCE}/vendor)
target_compile_options(write_models PRIVATE -O1)

add_executable(compare_cuts compare_cuts.cpp)
target_link_libraries(compare_cuts PRIVATE engine)
target_compile_options(compare_cuts PRIVATE -O1)
