# The tests need llama.cpp's answers and not its speed, so build only the library that they call, lightly optimised.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
set(CMAKE_CXX_FLAGS_RELEASE -O1)
