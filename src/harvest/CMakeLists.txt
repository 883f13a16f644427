# harvest_client is what stages and side tasks link; it is installed as millrace::harvest.
if(LINUX)
  file(GLOB client CONFIGURE_DEPENDS client/*.cpp policy/*.cpp)
else()
  set(client no_stage.cpp)
endif()
# It carries base's objects, so that the installed archive needs no other.
add_library(harvest_client STATIC ${client} $<TARGET_OBJECTS:base>)
# A user's program links only the objects that it needs, and so no more of the C++ library than it must.
set_target_properties(base harvest_client PROPERTIES UNITY_BUILD OFF)
add_library(millrace::harvest ALIAS harvest_client)
add_library(harvest_headers INTERFACE)
file(MAKE_DIRECTORY "${CMAKE_BINARY_DIR}/folders/harvest")
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_BINARY_DIR}/folders/harvest/harvest" SYMBOLIC)
target_include_directories(harvest_headers INTERFACE "${CMAKE_BINARY_DIR}/folders/harvest")
target_include_directories(harvest_client PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:include>)
target_link_libraries(harvest_client PUBLIC Threads::Threads ${CMAKE_DL_LIBS}
                      PRIVATE $<BUILD_INTERFACE:base> $<BUILD_INTERFACE:harvest_headers>)
target_compile_features(harvest_client INTERFACE cxx_std_17)
set_target_properties(harvest_client PROPERTIES EXPORT_NAME harvest OUTPUT_NAME millrace_harvest)
install(TARGETS harvest_client EXPORT millrace COMPONENT development ARCHIVE DESTINATION lib)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/millrace DESTINATION include COMPONENT development)

if(LINUX)
  file(GLOB manager CONFIGURE_DEPENDS manager/*.cpp)
  add_library(harvest STATIC ${manager})
  # It wakes ten times a second, and compiles in half the time.
  target_compile_options(harvest PRIVATE -O1)
  target_link_libraries(harvest PUBLIC base database harvest_client harvest_headers PRIVATE report)
endif()
