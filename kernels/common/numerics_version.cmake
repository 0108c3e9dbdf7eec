# Sets `numerics_version`. A module states it, so that newer Python code refuses a stale build.
set(versions ${CMAKE_CURRENT_LIST_DIR}/../../services/headway/common/model/versions.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${versions})
file(STRINGS ${versions} line REGEX "^NUMERICS_VERSION = ")
string(REGEX MATCH "[0-9]+" numerics_version "${line}")
