millrace_library(engine cluster llama model sample)
include(cpu/kernels.cmake)
