// Chooses a kernel for the dtype, layout and alignment of a call, and runs it.
#include <stdexcept>

#include "channels_last.cuh"
#include "planar.cuh"

namespace stereo_accel {
namespace {

constexpr int kBlock = 256;

// Asking for only two blocks to a multiprocessor lets ptxas use registers instead of spilling.
template <typename Thread>
__global__ void __launch_bounds__(kBlock, 2) cost_volume(Thread thread, std::uint64_t count) {
  const std::uint64_t index = std::uint64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (index < count) thread(Digits{index});
}

template <typename Thread>
void run(const Thread& thread, const Target& target) {
  const std::uint64_t count = thread.threads();
  if (target.host) {
    for (std::uint64_t index = 0; index < count; ++index) thread(Digits{index});
  } else if (count > 0) {
    const auto stream = reinterpret_cast<cudaStream_t>(target.stream);
    cost_volume<<<unsigned((count + kBlock - 1) / kBlock), kBlock, 0, stream>>>(thread, count);
    if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
      throw std::runtime_error(std::string("cost_volume: ") + cudaGetErrorString(error));
    }
  }
}

template <typename T, int V>
void run_packed(const Call<T>& call, bool backward, const Target& target) {
  const bool product = call.kind == Kind::correlation;
  if (call.channels_last) {
    using namespace channels_last;
    if (backward && product) return run(Gradient<T, V, true>{call}, target);
    if (backward) return run(Gradient<T, V, false>{call}, target);
    if (call.kind == Kind::difference) return run(Pair<T, V, true>{call}, target);
    return product ? run(Correlate<T, V>{call}, target) : run(Pair<T, V, false>{call}, target);
  }
  using namespace planar;
  if (backward && product) return run(Gradient<T, V, true>{call}, target);
  if (backward) return run(Gradient<T, V, false>{call}, target);
  return product ? run(Correlate<T, V>{call}, target) : run(Pair<T, V>{call}, target);
}

template <typename T>
void run_typed(const Problem& problem, const Pointers& at, bool backward, const Target& target) {
  const Call<T> call(problem, at);
  const auto addresses = at.left | at.right | at.volume | at.left_gradient | at.right_gradient;
  const auto packs_into = [&](int lanes) {
    if (addresses % (lanes * sizeof(T)) != 0) return false;
    if (call.channels_last) return call.group_size % lanes == 0;
    return call.step == 1 && call.width % lanes == 0 && call.start % lanes == 0;
  };
  if constexpr (sizeof(T) == 2) {
    if (packs_into(8)) return run_packed<T, 8>(call, backward, target);
  }
  if (packs_into(4)) return run_packed<T, 4>(call, backward, target);
  run_packed<T, 1>(call, backward, target);
}

void dispatch(const Problem& problem, const Pointers& at, bool backward, const Target& target) {
  switch (problem.dtype) {
    case Dtype::float32: return run_typed<float>(problem, at, backward, target);
    case Dtype::float16: return run_typed<__half>(problem, at, backward, target);
    case Dtype::bfloat16: return run_typed<__nv_bfloat16>(problem, at, backward, target);
  }
}

}  // namespace

void cost_volume_forward(const Problem& problem, const Pointers& at, const Target& target) {
  dispatch(problem, at, false, target);
}

void cost_volume_backward(const Problem& problem, const Pointers& at, const Target& target) {
  dispatch(problem, at, true, target);
}

std::string device_error() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, cost_volume<planar::Pair<float, 1>>);
  cudaGetLastError();  // or the next launch would report it as its own
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

std::vector<int> architectures() {
  std::vector<int> list{__CUDA_ARCH_LIST__};
  for (int& architecture : list) architecture /= 10;
  return list;
}

}  // namespace stereo_accel
