set(MILLRACE_XGRAMMAR "${PROJECT_SOURCE_DIR}/build/deps/xgrammar" CACHE PATH
    "Where XGrammar is installed (see scripts/xgrammar.sh)")
find_library(XGRAMMAR_LIBRARY xgrammar HINTS ${MILLRACE_XGRAMMAR}/lib REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

millrace_library(text base)
target_include_directories(text SYSTEM PRIVATE ${MILLRACE_XGRAMMAR}/include)
target_link_libraries(text PRIVATE ${XGRAMMAR_LIBRARY} ${UTF8PROC_LIBRARY} llama)
