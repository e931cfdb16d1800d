# Builds the emulator. `run` calls this, with OUT set to its build folder.
CUDA_HOME ?= /usr/local/cuda
FLAGS = -std=c++20 -O3 -mavx2 -mfma -mf16c -ffp-contract=off -fwrapv -fno-strict-aliasing \
        -fno-math-errno -fno-trapping-math -fPIC -fvisibility=hidden -w -I$(CUDA_HOME)/include
OBJECTS = $(patsubst emulator/%.cpp,$(OUT)/%.o,$(wildcard emulator/*.cpp)) $(OUT)/no_ops.o

$(OUT)/libcuda.so.1: $(OBJECTS)
	g++ -shared -Wl,-soname,libcuda.so.1 $^ -o $@.new && mv $@.new $@
$(OUT)/%.o: emulator/%.cpp $(wildcard emulator/*.h)
	g++ $(FLAGS) -c $< -o $@
# Library functions that only have to report success, such as cuBLAS's.
$(OUT)/no_ops.o: emulator/no_ops.txt
	sed 's/.*/int &() { return 0; }/' $< | gcc -fPIC -x c -c - -o $@
