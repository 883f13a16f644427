millrace_library(sample base)
target_compile_options(sample PRIVATE -O3 -fno-trapping-math -fopenmp-simd)
