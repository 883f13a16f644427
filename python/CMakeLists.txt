# Stages the package in <build>/python, beside the programs' folder; `make build` puts that on the path.
if(NOT LINUX)
  return()
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS core.cpp)
target_link_libraries(_core PRIVATE harvest_client)
# Its own libstdc++, kept to itself: the process may already hold an older one.
target_link_options(_core PRIVATE -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)
add_dependencies(programs _core)

cmake_path(GET MILLRACE_BIN PARENT_PATH staged)
cmake_path(APPEND staged python millrace)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${staged}/harvest")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/millrace"
     millrace/*.py millrace/*.pyi millrace/py.typed)
file(MAKE_DIRECTORY "${staged}/harvest/_startup")
foreach(source IN LISTS sources)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/millrace/${source}" "${staged}/${source}" SYMBOLIC)
endforeach()

# The wheel's root is the install prefix. The `millrace-harvest` script is millrace.harvest.__main__:main.
install(DIRECTORY millrace DESTINATION . COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
install(TARGETS _core LIBRARY DESTINATION millrace/harvest COMPONENT python EXCLUDE_FROM_ALL)

