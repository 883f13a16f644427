# The environment's clang, on the environment's libstdc++ and C library, with ASan, UBSan and coverage.
file(REAL_PATH "${CMAKE_CURRENT_LIST_DIR}/../../build/env" environment)
file(GLOB gcc "${environment}/lib/gcc/*/[0-9]*")
file(GLOB sysroot "${environment}/*-conda-linux-gnu/sysroot")
set(CMAKE_C_COMPILER "${environment}/bin/clang-22")
set(CMAKE_CXX_COMPILER "${environment}/bin/clang++-22")
find_program(CMAKE_AR ar)
set(CMAKE_C_FLAGS_INIT "--gcc-install-dir=${gcc} --sysroot=${sysroot} -isystem ${environment}/include -w")
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all")
string(APPEND CMAKE_CXX_FLAGS_INIT " -D_GLIBCXX_ASSERTIONS -gline-tables-only")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-L${environment}/lib -Wl,-rpath,${environment}/lib")
# Otherwise the coverage tables keep the unused functions of llama.cpp's chat code, which cannot be linked.
string(APPEND CMAKE_EXE_LINKER_FLAGS_INIT " -Wl,-z,start-stop-gc")
# A build type with no flags of its own: optimising instrumented code takes longer than a default run.
set(CMAKE_BUILD_TYPE Fuzz CACHE STRING "")
set(MILLRACE_FUZZ ON)
