cmake_minimum_required(VERSION 3.19)
project(rankwise LANGUAGES CXX)

option(RANKWISE_WERROR "Treat warnings as errors" OFF)
option(RANKWISE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# Only jaxlib's header is used: no MPI, CUDA or Python is compiled against or linked.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# The folders of native/. Each includes only from itself and from those before it.
set(LAYERS base mpi cuda memory shm comm p2p collectives api handlers)
list(TRANSFORM LAYERS REPLACE ".+" "native/\\0/*.cc" OUTPUT_VARIABLE PATTERNS)
file(GLOB SOURCES CONFIGURE_DEPENDS ${PATTERNS})
add_library(core MODULE ${SOURCES})
set_target_properties(core PROPERTIES
  PREFIX "librankwise_" SUFFIX ".so" CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_include_directories(core PRIVATE native)
target_include_directories(core SYSTEM PRIVATE "${JAXLIB}/include")
# A fused multiply-add would make a complex product depend on the order of its operands.
target_compile_options(core PRIVATE -Wall -Wextra -fopenmp-simd -ffp-contract=off -fno-trapping-math)

# A small call crosses half a dozen files in a tenth of a microsecond.
include(CheckIPOSupported)
check_ipo_supported(RESULT IPO)
if(IPO AND NOT RANKWISE_SANITIZE)
  set_target_properties(core PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
endif()

find_package(Threads REQUIRED)
target_link_libraries(core PRIVATE Threads::Threads ${CMAKE_DL_LIBS} $<$<PLATFORM_ID:Linux>:rt>)

if(RANKWISE_WERROR)
  target_compile_options(core PRIVATE -Werror)
endif()
if(RANKWISE_SANITIZE)
  target_compile_options(core PRIVATE -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(core PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS core LIBRARY DESTINATION rankwise)
install(FILES src/mpi4jax.py DESTINATION .)
