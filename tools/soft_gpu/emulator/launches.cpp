// Loading and launching kernels.
#include <fstream>

#include "runtime.h"

namespace {

cudaError_t check_grid(dim3 grid, dim3 block, size_t shared) {
  if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y > 65535 || grid.z > 65535 ||
      block.x * block.y * block.z > 1024 || shared > size_t(shared_limit())) {
    return fail(cudaErrorInvalidConfiguration, "invalid grid, block or shared memory");
  }
  return cudaSuccess;
}

cudaError_t launch(Kernel* kernel, dim3 grid, dim3 block, u32 shared, void** arguments,
                   void* stream) {
  if (auto error = check_grid(grid, block, shared); error || idle()) return error;
  if (kernel->device >= 0 && kernel->device != device)
    return fail(400, kernel->name + " was loaded on another card");
  if (stream && state().stream_devices.count(stream) && state().stream_devices[stream] != device)
    return fail(400, kernel->name + " was launched on another card's stream");
  std::lock_guard guard(state().launch_lock);
  try {
    if (kernel->code.empty()) parse(*kernel);
  } catch (Fault& fault) {
    kernel->code.clear();
    kernel->parameters.clear();
    kernel->parameter_bytes = 0;
    return fail(fault.code, kernel->name + ": " + fault.what());
  }
  if (kernel->threads && u32(kernel->threads) != block.x)
    return fail(1, kernel->name + " was compiled for another block size");
  Launch call{{grid.x, grid.y, grid.z},
              {block.x, block.y, block.z},
              shared,
              std::vector<u8>(kernel->parameter_bytes + 16),
              device};
  for (auto [offset, size] : kernel->parameters)
    memcpy(&call.parameters[offset], *arguments++, size);
  return enqueue(stream, [kernel, call]() -> int {
    std::lock_guard guard(state().launch_lock);
    try {
      execute(*kernel, call);
    } catch (Fault& fault) {
      return fail(fault.code, kernel->name + ": " + fault.what());
    }
    return 0;
  });
}

cudaError_t launch_from_runtime(const void* stub, dim3 grid, dim3 block, void** arguments,
                                size_t shared, void* stream) {
  if (auto found = state().functions.find(stub); found != state().functions.end()) {
    Function& function = found->second;
    if (!function.kernel) function.kernel.reset(new Kernel{function.name, function.module});
    return launch(function.kernel.get(), grid, block, shared, arguments, stream);
  }
  if (!in_pytorch && !idle())
    return fail(801, "a PyTorch kernel was launched whose values nothing computes");
  return check_grid(grid, block, 0);
}

thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pushed;

}  // namespace

// While this is set, launches do nothing: the Python side computes their values.
EXPORT void soft_gpu_in_pytorch(int inside) { in_pytorch = inside; }

// Only a library that `run` built holds its PTX as plain text.
EXPORT void** __cudaRegisterFatBinary(void* wrapper) { return new void*(wrapper); }

EXPORT void __cudaRegisterFunction(void** handle, const char* stub, char*, const char* name, ...) {
  if (!strstr(name, "stereo_accel")) return;
  const char* data = ((const char**)*handle)[1];
  const void* text = memmem(data, 16 + ((const u64*)data)[1], ".version ", 9);
  if (text) state().functions[stub] = {(const char*)text, name};
}

// PyTorch has no code for sm_89, whose cards run that for sm_86.
RUNTIME cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  memset(found, 0, sizeof *found);
  found->maxThreadsPerBlock = 1024;
  found->ptxVersion = found->binaryVersion = arch() == 89 ? 86 : arch();
  found->numRegs = 32;
  return ok;
}

RUNTIME cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t,
                                                               unsigned) {
  *count = 4;
  return ok;
}

RUNTIME cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared,
                         cudaStream_t stream) {
  return launch_from_runtime(stub, grid, block, arguments, shared, stream);
}

RUNTIME __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared,
                           cudaStream_t stream) {
  return launch_from_runtime(stub, grid, block, arguments, shared, stream);
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

RUNTIME __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  *stream = pushed.stream;
  return ok;
}

RUNTIME __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return ok;
}

DRIVER cuModuleLoadData(CUmodule* module, const void* image) {
  *module = CUmodule(new std::string((const char*)image));
  return CUDA_SUCCESS;
}

DRIVER cuModuleLoad(CUmodule* module, const char* path) {
  std::string text;
  getline(std::ifstream(path), text, '\0');
  return cuModuleLoadData(module, text.c_str());
}

DRIVER cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  Kernel* kernel = new Kernel{name, *(std::string*)module};
  kernel->device = device;
  *function = CUfunction(kernel);
  return CUDA_SUCCESS;
}

DRIVER cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

DRIVER cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned bx,
                      unsigned by, unsigned bz, unsigned shared, CUstream stream, void** arguments,
                      void**) {
  if (((Kernel*)function)->ptx.find(".entry") == std::string::npos) {
    return CUresult(
        launch_from_runtime(nullptr, {x, y, z}, {bx, by, bz}, arguments, shared, stream));
  }
  return CUresult(launch((Kernel*)function, {x, y, z}, {bx, by, bz}, shared, arguments, stream));
}

DRIVER cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                        void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}
