// Allocating, freeing and copying memory.
#include <sys/mman.h>

#include "runtime.h"

namespace {

cudaError_t allocate(void** pointer, size_t bytes, int owner) {
  std::lock_guard guard(state().memory_lock);
  if (owner >= 0 && state().used[owner] + bytes > capacity())
    return cudaError_t(last_error = cudaErrorMemoryAllocation);
  *pointer = mmap(0, bytes + 4096, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (owner >= 0) state().used[owner] += bytes;
  if (!idle() && !getenv("SOFT_GPU_SAMPLE") && bytes <= 1 << 28)
    memset(*pointer, 0xff, bytes);  // NaN until written
  state().regions[u64(*pointer)] = {u64(*pointer), u64(*pointer) + bytes, owner};
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  std::lock_guard guard(state().memory_lock);
  if (auto entry = state().regions.extract(u64(pointer))) {
    size_t bytes = entry.mapped().end - entry.mapped().begin;
    if (entry.mapped().device >= 0) state().used[entry.mapped().device] -= bytes;
    munmap(pointer, bytes + 4096);
  }
  return cudaSuccess;
}

}  // namespace

Region region_of(u64 address) {
  std::lock_guard guard(state().memory_lock);
  auto after = state().regions.upper_bound(address);
  return after != state().regions.begin() && address < (--after)->second.end ? after->second
                                                                             : Region{};
}

EXPORT int soft_gpu_holds(u64 address) { return region_of(address).end != 0; }

RUNTIME cudaMalloc(void** pointer, size_t bytes) {
  return unsafe_now() ? spoil("cudaMalloc") : allocate(pointer, bytes, device);
}

RUNTIME cudaFree(void* pointer) {
  return pointer && unsafe_now() ? spoil("cudaFree") : release(pointer);
}

RUNTIME cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, -1);
}

RUNTIME cudaFreeHost(void* pointer) { return release(pointer); }

RUNTIME cudaMemGetInfo(size_t* free, size_t* total) {
  *free = capacity() - state().used[device];
  *total = capacity();
  return ok;
}

RUNTIME cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  Region region = region_of(u64(pointer));
  *found = {!region.end         ? cudaMemoryTypeUnregistered
            : region.device < 0 ? cudaMemoryTypeHost
                                : cudaMemoryTypeDevice,
            std::max(region.device, 0)};
  return ok;
}

RUNTIME cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return unsafe_now() ? spoil("cudaMemcpy") : (memmove(to, from, bytes), ok);
}

RUNTIME cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                        cudaStream_t stream) {
  if (capturing(stream) && !(region_of(u64(to)).end && region_of(u64(from)).end))
    return spoil("a copy of pageable memory");
  if ((in_pytorch || idle()) && kind == cudaMemcpyDeviceToDevice) return ok;
  return enqueue(stream, [=] { return memmove(to, from, bytes), 0; });
}

RUNTIME cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                            cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

RUNTIME cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return in_pytorch || idle() ? ok : enqueue(stream, [=] { return memset(to, value, bytes), 0; });
}

DRIVER cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  if (!region_of(pointer).end) return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}
