// The cards, their properties, and errors.
#include <dlfcn.h>

#include "runtime.h"

namespace {

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxGridDimX:
      return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 49152;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrMultiProcessorCount:
      return setting("SOFT_GPU_SMS", arch() == 80 ? 108 : arch() == 90 ? 132 : 128);
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return arch() == 80 || arch() == 90 ? 2048 : 1536;
    case cudaDevAttrComputeCapabilityMajor:
      return arch() / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return arch() % 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return shared_limit();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return shared_limit() + 1024;
    default:
      return 1;
  }
}

int nothing() { return 0; }

}  // namespace

RUNTIME cudaGetDeviceCount(int* count) {
  *count = cards();
  return ok;
}

RUNTIME cudaGetDevice(int* index) {
  *index = device;
  return ok;
}

RUNTIME cudaSetDevice(int index) {
  return index < cards() ? (device = index, ok) : cudaError_t(last_error = 101);
}

RUNTIME cudaGetLastError() { return cudaError_t(std::exchange(last_error, 0)); }

RUNTIME cudaPeekAtLastError() { return cudaError_t(last_error); }

EXPORT const char* cudaGetErrorString(cudaError_t error) {
  switch (int(error)) {
    case 2:
      return "out of memory";
    case 700:
      return "an illegal memory access was encountered";
    case 716:
      return "misaligned address";
    case 801:
      return "the soft GPU does not support this: see its message";
    case 900:
      return "operation not permitted when stream is capturing";
    case 901:
      return "operation failed due to a previous error during capture";
    default:
      return "see the soft GPU's message";
  }
}

RUNTIME cudaDriverGetVersion(int* version) {
  *version = 13000;
  return ok;
}

RUNTIME cudaRuntimeGetVersion(int* version) {
  *version = 13000;
  return ok;
}

RUNTIME cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, "Soft GPU, not a card");
  p->major = arch() / 10;
  p->minor = arch() % 10;
  p->totalGlobalMem = capacity();
  p->warpSize = 32;
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = shared_limit();
  p->sharedMemPerMultiprocessor = shared_limit() + 1024;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->l2CacheSize = 1 << 20;
  p->maxBlocksPerMultiProcessor = 32;
  return ok;
}

RUNTIME cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return ok;
}

RUNTIME cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return ok;
}

RUNTIME cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return ok;
}

RUNTIME cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                         unsigned long long,
                                         cudaDriverEntryPointQueryResult* result) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = (void*)nothing;
  if (result) *result = cudaDriverEntryPointSuccess;
  return ok;
}

EXPORT int cublasCreate_v2(void** handle) {
  *handle = (void*)(handles += 256);
  return 0;
}

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                          void*, int* found) {
  *found = 1;
  return 0;
}

DRIVER cuCtxGetCurrent(CUcontext* context) {
  *context = CUcontext(uintptr_t(1 + device));
  return CUDA_SUCCESS;
}

DRIVER cuCtxGetDevice(CUdevice* index) {
  *index = device;
  return CUDA_SUCCESS;
}

DRIVER cuDeviceGet(CUdevice* found, int index) {
  *found = index;
  return CUDA_SUCCESS;
}

DRIVER cuDeviceGetCount(int* count) {
  *count = cards();
  return CUDA_SUCCESS;
}

DRIVER cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

DRIVER cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

DRIVER cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

DRIVER cuGetErrorString(CUresult error, const char** text) {
  last_error = 0;
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}
