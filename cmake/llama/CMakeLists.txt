# llama.cpp as Millrace uses it: shared libraries, beside which each back end is loaded at run time.
# scripts/llama.sh builds this.
cmake_minimum_required(VERSION 3.25)
project(millrace_llama C CXX)

option(NATIVE_CPU "Compile the CPU back end, and nothing else, for this processor" ON)
option(BACK_ENDS_ONLY "Need only the ggml folder of the source" OFF)
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
foreach(on BUILD_SHARED_LIBS GGML_BACKEND_DL GGML_LLAMAFILE GGML_CUDA_GRAPHS GGML_METAL_EMBED_LIBRARY
           LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
  set(${on} ON CACHE BOOL "")
endforeach()
# NCCL is off so that the toolkit alone is enough. The GPUs of one stage then use ggml's own sums.
foreach(off GGML_NATIVE GGML_OPENMP GGML_BLAS GGML_METAL GGML_CUDA_NCCL LLAMA_OPENSSL LLAMA_USE_PREBUILT_UI
            LLAMA_BUILD_IS_DEV LLAMA_ALL_WARNINGS GGML_ALL_WARNINGS)
  set(${off} OFF CACHE BOOL "")
endforeach()
if(NATIVE_CPU)
  foreach(feature SSE42 AVX AVX2 BMI2 FMA F16C)
    set(GGML_${feature} OFF CACHE BOOL "")
  endforeach()
endif()

if(BACK_ENDS_ONLY)
  add_subdirectory(${LLAMA_SOURCE}/ggml ggml EXCLUDE_FROM_ALL)
else()
  add_subdirectory(${LLAMA_SOURCE} llama.cpp EXCLUDE_FROM_ALL)
  # These only describe graphs and handle text, so their speed hardly matters and their compile time does.
  foreach(target llama llama-common)
    target_compile_options(${target} PRIVATE -O1)
  endforeach()
  target_compile_definitions(llama PRIVATE LLAMA_MAX_SEQ=1024) # As in cmake/llama.cmake.
endif()
if(NATIVE_CPU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(ggml-cpu PRIVATE -march=native)
elseif(NATIVE_CPU)
  target_compile_options(ggml-cpu PRIVATE -mcpu=native)
endif()

if(TARGET ggml-cuda)
  # scripts/nvml_header.sh fetches it.
  target_include_directories(ggml-cuda SYSTEM PRIVATE ${LLAMA_SOURCE}/../nvml)
endif()

# Apart from the CPU's, so that a program with no use for a GPU never starts its driver.
foreach(back_end ggml-cuda ggml-vulkan ggml-metal)
  if(TARGET ${back_end})
    set_target_properties(${back_end} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin/gpu)
  endif()
endforeach()
