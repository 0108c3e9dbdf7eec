# Generates the typed stubs, the package headway.v1. An editable install puts them beside the
# sources, where editors and mypy look.
if(SKBUILD_STATE STREQUAL "editable")
  set(root ${PROJECT_SOURCE_DIR}/services)
else()
  set(root ${CMAKE_CURRENT_BINARY_DIR})
  install(DIRECTORY ${root}/headway/v1 DESTINATION headway)
endif()

file(GLOB protos CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} headway/v1/*.proto)
add_custom_target(stubs ALL
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${root}/headway/v1
  COMMAND Python::Interpreter -m grpc_tools.protoc -I. ${protos}
          --python_out=${root} --grpc_python_out=${root}
          --mypy_out=quiet:${root} --mypy_grpc_out=quiet:${root}
  COMMAND ${CMAKE_COMMAND} -E touch ${root}/headway/v1/__init__.py
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)
