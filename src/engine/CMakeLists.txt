millrace_library(engine model_tuned sample)

# Only the kernels are compiled for newer processors; cpu/choice.cpp picks a set that this one can run.
set(kernel_options -O3 -fno-math-errno -ffp-contract=off -Wno-psabi)
set_property(SOURCE cpu/portable.cpp cpu/avx2.cpp cpu/avx512.cpp PROPERTY COMPILE_OPTIONS ${kernel_options})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE cpu/avx2.cpp cpu/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma -mf16c)
  # GCC's own AVX-512 headers trip its warnings about uninitialised values.
  set_property(SOURCE cpu/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx512f -mavx512bw -mavx512vl -mavx512dq
               -mavx512vnni -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
