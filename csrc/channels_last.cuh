// Kernels for [B, H, W, C] views and [B, D, H, W, C'] volumes. A pack is V channels of one pixel,
// so a shift by any disparity keeps it aligned.
#pragma once

#include "thread.cuh"

namespace stereo_accel::channels_last {

// Concatenation and difference. A thread writes one pack at each of kLevels levels, which spreads
// the cost of finding its place. It loads them all first, so that the loads overlap.
template <typename T, int V, bool Subtract>
struct Pair {
  static constexpr int kLevels = 8;
  Call<T> p;

  std::int64_t threads() const {
    return p.pixels * ceil_div(p.levels, kLevels) * (p.volume_channels / V);
  }

  ANYWHERE void operator()(Digits digits) const {
    const int wide = p.volume_channels;
    const int c = digits.pop(wide / V) * V, x = digits.pop(p.width), y = digits.pop(p.height);
    const int first = digits.pop(ceil_div(p.levels, kLevels)) * kLevels;
    const std::int64_t b = digits.rest, pixel = std::int64_t(y) * p.width + x;
    const std::int64_t here = (b * p.area + pixel) * p.channels;

    const bool is_right = !Subtract && c >= p.channels;
    const std::int64_t shift = -std::int64_t(p.step) * p.channels;
    const T* right = p.right + here + c - std::int64_t(p.disparity(first) + is_right) * p.channels;
    const auto left = load<V>(p.left + here + c, !is_right);
    Pack<T, V> shifted[kLevels];
    UNROLL for (int l = 0; l < kLevels; ++l, right += shift) {
      shifted[l] = load<V>(right, (Subtract || is_right) && p.inside(x - p.disparity(first + l)));
    }

    T* out = p.volume + ((b * p.levels + first) * p.area + pixel) * wide + c;
    UNROLL for (int l = 0; l < kLevels; ++l, out += p.level_stride) {
      const bool has_left = !is_right && (!p.mask_left || p.inside(x - p.disparity(first + l)));
      Pack<T, V> value = select(has_left, left, shifted[l]);
      if constexpr (Subtract) {
        UNROLL for (int v = 0; v < V; ++v) value.lane[v] = T(value[v] - shifted[l][v]);
      }
      if (first + l < p.levels) store(out, value);
    }
  }
};

// A thread sums one group of one pixel, kLevels levels at a time. Its neighbours read the same
// right pixels one level later, from the L1 cache.
template <typename T, int V>
struct Correlate {
  static constexpr int kLevels = 16;
  Call<T> p;

  std::int64_t threads() const { return p.pixels * p.groups; }

  ANYWHERE void operator()(Digits digits) const {
    const int group = digits.pop(p.groups), x = digits.pop(p.width), y = digits.pop(p.height);
    const std::int64_t b = digits.rest, pixel = std::int64_t(y) * p.width + x;
    const std::int64_t here = (b * p.area + pixel) * p.channels + group * p.group_size;
    T* out = p.volume + b * p.levels * p.level_stride + pixel * p.groups + group;

    for (int first = 0; first < p.levels; first += kLevels) {
      float sums[kLevels] = {};
      for (int k = 0; k < p.group_size; k += V) {
        const auto left = load<V>(p.left + here + k);
        const T* right = p.right + here + k - std::int64_t(p.disparity(first)) * p.channels;
        UNROLL for (int l = 0; l < kLevels; ++l, right -= std::int64_t(p.step) * p.channels) {
          const auto shifted = load<V>(right, p.inside(x - p.disparity(first + l)));
          UNROLL for (int v = 0; v < V; ++v) sums[l] += left[v] * shifted[v];
        }
      }
      UNROLL for (int l = 0; l < kLevels; ++l, out += p.level_stride) {
        if (first + l == p.levels) return;
        *out = T(p.inside(x - p.disparity(first + l)) ? sums[l] * p.mean : 0.0f);
      }
    }
  }
};

// A thread gathers one pack of one view's gradient from every level: no atomics, and one order
// of summation. `Product` is whether the volume is a correlation.
template <typename T, int V, bool Product>
struct Gradient {
  static constexpr int kLevels = 8;
  Call<T> p;

  std::int64_t threads() const { return p.pixels * 2 * (p.channels / V); }

  ANYWHERE void operator()(Digits digits) const {
    const int c = digits.pop(p.channels / V) * V;
    const bool of_right = digits.pop(2);
    const int x = digits.pop(p.width), y = digits.pop(p.height), wide = p.volume_channels;
    const std::int64_t b = digits.rest, pixel = std::int64_t(y) * p.width + x;
    const std::int64_t here = (b * p.area + pixel) * p.channels + c;

    // Left pixel x met right pixel x - d in column x of the volume, and right pixel x met left
    // pixel x + d in column x + d.
    const int sign = of_right ? 1 : -1, start = sign * p.start, step = sign * p.step;
    const std::int64_t column = of_right ? wide : 0;
    const T* other = (of_right ? p.left : p.right) + here + std::int64_t(start) * p.channels;
    const T* upstream = p.volume + (b * p.levels * p.area + pixel) * wide + start * column +
                        p.volume_channel(c, of_right);
    const bool unmasked = !Product && !of_right && !p.mask_left;

    float sums[V] = {};
    for (int first = 0; first < p.levels; first += kLevels) {
      // Loading before adding keeps kLevels loads in flight.
      Pack<T, V> terms[kLevels];
      Pack<T, 1> weights[kLevels];
      UNROLL for (int l = 0; l < kLevels; ++l) {
        const int level = first + l;
        const bool live = level < p.levels && (unmasked || p.inside(x + start + level * step));
        terms[l] = load<V>(Product ? other : upstream, live);
        weights[l] = load<1>(upstream, Product && live);
        upstream += p.level_stride + step * column;
        other += std::int64_t(step) * p.channels;
      }
      UNROLL for (int l = 0; l < kLevels; ++l) {
        UNROLL for (int v = 0; v < V; ++v) sums[v] += terms[l][v] * (Product ? weights[l][0] : 1);
      }
    }
    store_scaled((of_right ? p.right_gradient : p.left_gradient) + here, sums, p.factor(of_right));
  }
};

}  // namespace stereo_accel::channels_last
