# Builds the native CPU kernel. Where it cannot be built the install still succeeds,
# and jaxquant runs its portable path.
cmake_minimum_required(VERSION 3.20)
project(jaxquant LANGUAGES NONE)

macro(skip_kernel reason)
  message(WARNING "Not building jaxquant's native kernel: ${reason}")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_kernel("no working C++ compiler was found.")
endif()
enable_language(CXX)
set(src jaxquant/_ops/kernel)
if(NOT MSVC AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_sources ${src}/avx2_floats.cc ${src}/avx2.cc)
  set(avx512_sources ${src}/avx512_floats.cc ${src}/avx512.cc)
  set(sources ${avx2_sources} ${avx512_sources} ${src}/avx512_vnni.cc)
  set(newest_flag -mavx512vnni)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set_source_files_properties(${avx2_sources} ${src}/quantize_rows.cc
                              PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(${avx512_sources} PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
  set_source_files_properties(${src}/avx512_vnni.cc
                              PROPERTIES COMPILE_OPTIONS "${avx512_flags};${newest_flag}")
elseif(NOT MSVC AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(sources ${src}/neon_floats.cc ${src}/neon.cc)
  set(newest_flag -march=armv8.2-a+dotprod)
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS ${newest_flag})
else()
  skip_kernel("it needs GCC or Clang, on x86-64 or 64-bit Arm.")
endif()
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(${newest_flag} compiler_is_recent)
if(NOT compiler_is_recent)
  skip_kernel("the compiler is too old.")
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE jaxlib_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(kernel MODULE ${src}/handler.cc ${src}/schedule.cc ${src}/quantize_rows.cc ${sources})

# Left out where the compiler or its assembler is too old for it.
macro(add_optional_source name macro_name instruction)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_source_compiles("int main() { asm(\"${instruction}\"); }" builds_${name})
  unset(CMAKE_REQUIRED_FLAGS)
  if(builds_${name})
    target_sources(kernel PRIVATE ${src}/${name}.cc)
    target_compile_definitions(kernel PRIVATE ${macro_name})
    set_source_files_properties(${src}/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endmacro()
include(CheckCXXSourceCompiles)
if(avx2_flags)
  add_optional_source(avx2_vnni JQ_AVX_VNNI "{vex} vpdpbusd %ymm0, %ymm0, %ymm0" ${avx2_flags}
                      -mavxvnni)
endif()
if(avx512_flags AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_optional_source(amx JQ_AMX tilerelease ${avx512_flags} -mavx512vnni)
endif()

target_include_directories(kernel SYSTEM PRIVATE "${jaxlib_dir}/include")
target_compile_features(kernel PRIVATE cxx_std_17)
target_compile_options(kernel PRIVATE -O3 -ffp-contract=fast -fno-trapping-math)
set_target_properties(kernel PROPERTIES OUTPUT_NAME libjaxquant PREFIX "" SUFFIX ".so"
                      CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS kernel LIBRARY DESTINATION jaxquant/_ops)
