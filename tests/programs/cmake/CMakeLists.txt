# Each way of linking guarder from CMake, into a program that itself never names malloc.
cmake_minimum_required(VERSION 3.15)
project(linking C)

find_package(guarder 0.1 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(GUARDER REQUIRED IMPORTED_TARGET guarder)
add_link_options(LINKER:--as-needed)

# All the work, `main` included, is in a shared library.
add_library(work SHARED ../which_allocator.c)
target_compile_options(work PRIVATE -fno-builtin -w)

set(empty ${CMAKE_BINARY_DIR}/empty.c)
file(WRITE ${empty} "")
function(program name)
  add_executable(${name} ${empty})
  target_link_libraries(${name} PRIVATE work ${ARGN})
endfunction()

set(includes_header ${CMAKE_BINARY_DIR}/includes_header.c)
file(WRITE ${includes_header} "#include <guarder.h>\n")
add_library(archive STATIC ${includes_header})
target_link_libraries(archive PRIVATE guarder::guarder)

program(control)
program(by_package guarder::guarder)
program(by_archive archive)
program(by_pkg_config PkgConfig::GUARDER)
