# A back end for ggml, which programs load if GGML_BACKEND_PATH names it. docs/gpu.md describes it.
add_library(ggml-pretend MODULE counts.cpp device.cpp hollow.cpp memory.cpp settings.cpp stream.cpp)
target_link_libraries(ggml-pretend PRIVATE llama_cpp)
millrace_use_llama_internals(ggml-pretend)

millrace_test(gpu_test engine)
add_dependencies(gpu_test ggml-pretend)
add_test(NAME gpu_test_by_vulkans_rules COMMAND gpu_test --gtest_filter=OnAGpu.*)
set_property(TEST gpu_test_by_vulkans_rules PROPERTY ENVIRONMENT PRETEND_GPU_RULES=vulkan)
set_property(TEST gpu_test gpu_test_by_vulkans_rules APPEND PROPERTY ENVIRONMENT
             GGML_BACKEND_PATH=$<TARGET_FILE:ggml-pretend>)
