find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

millrace_library(text base chat grammar llama model sample)
target_link_libraries(text PRIVATE ${UTF8PROC_LIBRARY})
