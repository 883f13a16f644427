# Include after find_package(ggml). A static ggml's package leaves out CUDA's shared libraries.
if(TARGET ggml::ggml-cuda AND NOT GGML_SHARED_LIB)
  target_link_libraries(ggml::ggml-cuda INTERFACE CUDA::cudart CUDA::cublas)
endif()
