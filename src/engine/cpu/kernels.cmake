# Only the kernels are compiled for newer processors; choice.cpp picks a set that this one can run.
function(millrace_kernel_options file)
  set_property(SOURCE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${file} PROPERTY COMPILE_OPTIONS
               -O3 -fno-math-errno -ffp-contract=off -Wno-psabi ${ARGN})
endfunction()

millrace_kernel_options(portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  millrace_kernel_options(avx2.cpp ${avx2})
  millrace_kernel_options(avx_vnni.cpp ${avx2} -mavxvnni)
  # GCC's own AVX-512 headers trip its warnings about uninitialised values.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -Wno-uninitialized
             $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  millrace_kernel_options(avx512_bw.cpp ${avx512})
  millrace_kernel_options(avx512.cpp ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  millrace_kernel_options(neon.cpp -march=armv8.2-a+dotprod)
endif()
