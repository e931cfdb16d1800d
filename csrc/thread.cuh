// The pieces that a kernel's thread is written with. Threads share nothing and never wait for
// each other, so the same code runs on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cost_volume.h"

#define ANYWHERE __host__ __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
#else
#define UNROLL
#endif

namespace stereo_accel {

ANYWHERE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Splits a thread's number into coordinates, the fastest first.
struct Digits {
  std::uint64_t rest;

  ANYWHERE int pop(unsigned base) {
    const int digit = rest % base;
    rest /= base;
    return digit;
  }
};

// V neighbouring elements that move in one instruction.
template <typename T, int V>
struct alignas(sizeof(T) * V) Pack {
  T lane[V];

  ANYWHERE float operator[](int v) const { return static_cast<float>(lane[v]); }
};

// The plain type of each size. Copying through it keeps the compiler from splitting a pack.
template <int Bytes> struct Word;
template <> struct Word<2> { using type = unsigned short; };
template <> struct Word<4> { using type = unsigned; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// Zeros unless `wanted`, and then the address is not touched.
template <int V, typename T>
ANYWHERE Pack<T, V> load(const T* address, bool wanted = true) {
  using Bits = typename Word<sizeof(T) * V>::type;
  Bits bits{};
  if (wanted) bits = *reinterpret_cast<const Bits*>(address);
  Pack<T, V> pack;
  memcpy(static_cast<void*>(&pack), &bits, sizeof bits);
  return pack;
}

template <typename T, int V>
ANYWHERE void store(T* address, const Pack<T, V>& pack) {
  using Bits = typename Word<sizeof(T) * V>::type;
  Bits bits;
  memcpy(&bits, &pack, sizeof bits);
#ifdef __CUDA_ARCH__
  __stwb(reinterpret_cast<Bits*>(address), bits);  // a plain store can come out as four narrow ones
#else
  *reinterpret_cast<Bits*>(address) = bits;
#endif
}

// Whole words at a time. Choosing between the packs themselves would take each lane apart.
template <typename T, int V>
ANYWHERE Pack<T, V> select(bool first, Pack<T, V> a, const Pack<T, V>& b) {
  typename Word<sizeof(T) * V>::type bits, other;
  memcpy(&bits, &a, sizeof bits);
  memcpy(&other, &b, sizeof bits);
  if (!first) bits = other;
  memcpy(static_cast<void*>(&a), &bits, sizeof bits);
  return a;
}

template <typename T, int V>
ANYWHERE void store_scaled(T* address, const float (&values)[V], float scale) {
  Pack<T, V> pack;
  UNROLL for (int v = 0; v < V; ++v) pack.lane[v] = static_cast<T>(values[v] * scale);
  store(address, pack);
}

// What every kernel is given: a call's typed pointers, and sizes worked out once on the host.
template <typename T>
struct Call : Problem {
  const T *left, *right;
  T *volume, *left_gradient, *right_gradient;

  const int group_size = channels / groups;
  const int volume_channels =
      kind == Kind::correlation ? groups : kind == Kind::concat ? 2 * channels : channels;
  const std::int64_t area = std::int64_t(height) * width, pixels = batch * area;
  const std::int64_t level_stride = channels_last ? area * volume_channels : area;
  const float mean = 1.0f / group_size;

  Call(const Problem& problem, const Pointers& at)
      : Problem(problem),
        left(reinterpret_cast<const T*>(at.left)),
        right(reinterpret_cast<const T*>(at.right)),
        volume(reinterpret_cast<T*>(at.volume)),
        left_gradient(reinterpret_cast<T*>(at.left_gradient)),
        right_gradient(reinterpret_cast<T*>(at.right_gradient)) {}

  ANYWHERE int disparity(int level) const { return start + level * step; }
  ANYWHERE bool inside(int x) const { return unsigned(x) < unsigned(width); }

  // The channel of the volume that channel `c` of a view flows into.
  ANYWHERE int volume_channel(int c, bool of_right) const {
    if (kind == Kind::correlation) return c / group_size;
    return kind == Kind::concat && of_right ? channels + c : c;
  }

  // The constant factor on that path.
  ANYWHERE float factor(bool of_right) const {
    if (kind == Kind::correlation) return mean;
    return kind == Kind::difference && of_right ? -1.0f : 1.0f;
  }
};

}  // namespace stereo_accel
