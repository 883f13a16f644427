# toml++ is used as headers alone, so that the worker, which links this folder, needs no shared library.
millrace_library(cluster base)
find_path(TOMLPLUSPLUS_INCLUDE toml++/toml.h REQUIRED)
target_include_directories(cluster SYSTEM PRIVATE ${TOMLPLUSPLUS_INCLUDE})
set_source_files_properties(toml_reader.cpp profile.cpp PROPERTIES COMPILE_OPTIONS -O1)
