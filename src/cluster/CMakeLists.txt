millrace_library(cluster base model)
find_path(TOMLPLUSPLUS_INCLUDE toml++/toml.h REQUIRED)
target_include_directories(cluster SYSTEM PUBLIC ${TOMLPLUSPLUS_INCLUDE})
set_source_files_properties(toml_reader.cpp PROPERTIES COMPILE_OPTIONS -O1)
