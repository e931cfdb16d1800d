// What the stand-ins for CUDA's runtime and driver share. "Device" memory is host memory, and
// every stream runs its work at once.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "machine.h"

#define RUNTIME extern "C" __attribute__((visibility("default"))) cudaError_t
#define DRIVER extern "C" __attribute__((visibility("default"))) CUresult
#define EXPORT extern "C" __attribute__((visibility("default")))
constexpr auto ok = cudaSuccess;

inline int setting(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

inline int arch() { return setting("SOFT_GPU_ARCH", 89); }

inline int cards() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && (!*visible || *visible == '-') ? 0 : setting("SOFT_GPU_COUNT", 1);
}

inline size_t capacity() { return size_t(setting("SOFT_GPU_MIB", 8192)) << 20; }

inline int shared_limit() { return arch() == 80 ? 166912 : arch() == 90 ? 232448 : 101376; }

inline bool idle() {
  static bool value = setting("SOFT_GPU_IDLE", 0);
  return value;
}

using Node = std::function<int()>;
using Graph = std::vector<Node>;

struct Event {
  double time = 0;
  u64 capture = 0;
};

struct Function {
  const char* module;
  std::string name;
  std::unique_ptr<Kernel> kernel;
};

struct State {
  std::recursive_mutex memory_lock, launch_lock;
  std::map<u64, Region> regions;
  std::map<const void*, Function> functions;  // the extension's, by their host stubs
  std::map<void*, int> stream_devices;
  size_t used[16] = {};
  Graph* capture = nullptr;
  std::set<void*> capturing;
  std::thread::id capturer;
  u64 capture_id = 0;
  bool spoilt = false, global = false;
  int (*host_node)(long) = nullptr;
};

inline State& state() {
  static State* one = new State;
  return *one;
}  // libraries register kernels before main

inline thread_local int device, last_error, capture_mode, in_pytorch;
inline std::atomic<uintptr_t> handles = 0x1000;

inline cudaError_t fail(int code, const std::string& what) {
  fprintf(stderr, "soft GPU: %s\n", what.c_str());
  return cudaError_t(last_error = code);
}

inline bool capturing(void* stream) { return state().capture && state().capturing.count(stream); }

inline cudaError_t spoil(const char* what) {
  state().spoilt = true;
  return fail(900, std::string(what) + " during graph capture");
}

inline bool unsafe_now() {
  return state().capture && capture_mode != cudaStreamCaptureModeRelaxed &&
         (state().global || state().capturer == std::this_thread::get_id());
}

inline cudaError_t enqueue(void* stream, Node node) {
  if (capturing(stream)) {
    state().capture->push_back(std::move(node));
    return cudaSuccess;
  }
  return cudaError_t(node());
}
