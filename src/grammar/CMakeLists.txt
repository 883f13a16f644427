set(MILLRACE_XGRAMMAR "${PROJECT_SOURCE_DIR}/build/deps/xgrammar" CACHE PATH
    "Where XGrammar is installed (see scripts/xgrammar.sh)")
find_library(XGRAMMAR_LIBRARY xgrammar HINTS ${MILLRACE_XGRAMMAR}/lib REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

millrace_library(grammar base chat)
target_include_directories(grammar SYSTEM PRIVATE ${MILLRACE_XGRAMMAR}/include)
target_link_libraries(grammar PRIVATE ${XGRAMMAR_LIBRARY} ${UTF8PROC_LIBRARY})
