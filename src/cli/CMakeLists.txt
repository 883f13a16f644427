# CLI11 is compiled once, in program.cpp, instead of in every command.
find_package(CLI11 REQUIRED)
add_library(cli STATIC program.cpp)
millrace_expose_folder(cli)
target_link_libraries(cli PUBLIC base)
target_include_directories(cli SYSTEM PUBLIC $<TARGET_PROPERTY:CLI11::CLI11,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_definitions(cli PUBLIC CLI11_COMPILE)
target_compile_options(cli PRIVATE -O1)

file(GLOB commands CONFIGURE_DEPENDS commands/*.cpp)
millrace_program(millrace main.cpp cluster_text.cpp config_file.cpp forward.cpp model_flags.cpp problem_flags.cpp
                 remembered.cpp serve_flags.cpp ${commands})
target_link_libraries(millrace PRIVATE cli)
foreach(folder api bench cluster coordinator import model plan report server sim text tune)
  target_link_libraries(millrace PRIVATE $<TARGET_NAME_IF_EXISTS:${folder}>)
endforeach()

foreach(program worker harvest)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${program}/CMakeLists.txt)
    add_subdirectory(${program})
  endif()
endforeach()
