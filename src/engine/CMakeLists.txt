millrace_library(engine model_tuned sample)
include(cpu/kernels.cmake)
