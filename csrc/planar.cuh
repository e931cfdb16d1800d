// Kernels for [B, C, H, W] views and [B, C', D, H, W] volumes. A pack is V neighbouring columns.
// V > 1 needs a step of 1, and V to divide the width and the first disparity.
#pragma once

#include "thread.cuh"

namespace stereo_accel::planar {

constexpr int kLevels = 8;

// All that V columns meet over kLevels levels, going left (Sign = -1) or right (+1) along a row.
// A shifted pack is not aligned, so the aligned packs around it are loaded, each wholly inside or
// outside the row. Once loops are unrolled, picking from them costs nothing.
template <typename T, int V, int Sign>
struct Window {
  static constexpr int kPacks = ceil_div(kLevels - 1, V) + 1;
  Pack<T, V> packs[kPacks];
  bool inside[kPacks];

  // `origin` is the column that lane 0 meets at the first level. Loads only if `wanted`.
  ANYWHERE Window(const Call<T>& p, const T* row, int origin, bool wanted = true) {
    UNROLL for (int j = 0; j < kPacks; ++j) {
      const int x = origin + Sign * j * V * p.step;
      inside[j] = p.inside(x);
      packs[j] = load<V>(row + x, wanted && inside[j]);
    }
  }

  static ANYWHERE int pack(int l, int v) { return Sign > 0 ? (v + l) / V : (l - v + V - 1) / V; }
  ANYWHERE bool has(int l, int v) const { return inside[pack(l, v)]; }
  ANYWHERE T at(int l, int v) const {
    return packs[pack(l, v)].lane[v + Sign * (l - pack(l, v) * V)];
  }
};

// Concatenation and difference. A thread writes one pack at each of kLevels levels.
template <typename T, int V>
struct Pair {
  Call<T> p;

  std::int64_t threads() const {
    return p.pixels / V * ceil_div(p.levels, kLevels) * p.volume_channels;
  }

  ANYWHERE void operator()(Digits digits) const {
    const int x = digits.pop(p.width / V) * V, y = digits.pop(p.height);
    const int first = digits.pop(ceil_div(p.levels, kLevels)) * kLevels;
    const int wide = p.volume_channels, c = digits.pop(wide);
    const bool subtract = p.kind == Kind::difference, has_left = c < p.channels;
    const std::int64_t b = digits.rest, line = std::int64_t(y) * p.width;
    const std::int64_t row = (b * p.channels + (has_left ? c : c - p.channels)) * p.area + line;

    const auto left = load<V>(p.left + row + x, has_left);
    const Window<T, V, -1> right(p, p.right + row, x - p.disparity(first), subtract || !has_left);
    T* out = p.volume + ((b * wide + c) * p.levels + first) * p.area + line + x;
    UNROLL for (int l = 0; l < kLevels; ++l, out += p.level_stride) {
      Pack<T, V> value;
      UNROLL for (int v = 0; v < V; ++v) {
        const bool keep_left = has_left && (!p.mask_left || right.has(l, v));
        value.lane[v] = keep_left ? left.lane[v] : right.at(l, v);
      }
      if (subtract) {
        UNROLL for (int v = 0; v < V; ++v) value.lane[v] = T(value[v] - float(right.at(l, v)));
      }
      if (first + l < p.levels) store(out, value);
    }
  }
};

// A thread sums a tile of V columns by kLevels levels, from about three loads for each channel.
template <typename T, int V>
struct Correlate {
  Call<T> p;

  std::int64_t threads() const { return p.pixels / V * ceil_div(p.levels, kLevels) * p.groups; }

  ANYWHERE void operator()(Digits digits) const {
    const int x = digits.pop(p.width / V) * V;
    const int first = digits.pop(ceil_div(p.levels, kLevels)) * kLevels;
    const std::int64_t line = std::int64_t(digits.pop(p.height)) * p.width;
    const std::int64_t group = digits.rest;  // counted through the batch
    std::int64_t row = group * p.group_size * p.area + line;

    float sums[kLevels][V] = {};
    for (int k = 0; k < p.group_size; ++k, row += p.area) {
      const auto left = load<V>(p.left + row + x);
      const Window<T, V, -1> right(p, p.right + row, x - p.disparity(first));
      UNROLL for (int l = 0; l < kLevels; ++l) {
        UNROLL for (int v = 0; v < V; ++v) {
          if (right.has(l, v)) sums[l][v] += left[v] * float(right.at(l, v));
        }
      }
    }

    T* out = p.volume + (group * p.levels + first) * p.area + line + x;
    UNROLL for (int l = 0; l < kLevels; ++l, out += p.level_stride) {
      if (first + l < p.levels) store_scaled(out, sums[l], p.mean);
    }
  }
};

// A thread gathers one pack of one view's gradient from every level: no atomics, and one order
// of summation. `Product` is whether the volume is a correlation.
template <typename T, int V, bool Product>
struct Gradient {
  Call<T> p;

  std::int64_t threads() const { return p.pixels / V * 2 * p.channels; }

  ANYWHERE void operator()(Digits digits) const {
    // Threads that read the same channel of the volume run together, and share it in the caches.
    const int sharing = Product ? p.group_size : 1;
    const int x = digits.pop(p.width / V) * V, k = digits.pop(sharing);
    const std::int64_t line = std::int64_t(digits.pop(p.height)) * p.width;
    const bool of_right = digits.pop(2);
    const int c = digits.pop(p.channels / sharing) * sharing + k;
    const std::int64_t b = digits.rest, row = (b * p.channels + c) * p.area + line;
    const std::int64_t channel = b * p.volume_channels + p.volume_channel(c, of_right);
    const T* upstream = p.volume + channel * p.levels * p.area + line;

    float sums[V] = {};
    if (of_right) {
      gather_right(upstream, p.left + row, x, sums);
    } else {
      gather_left(upstream, p.right + row, x, sums);
    }
    T* out = of_right ? p.right_gradient : p.left_gradient;
    store_scaled(out + row + x, sums, p.factor(of_right));
  }

  // Left pixel x met right pixel x - d in column x of the volume.
  ANYWHERE void gather_left(const T* upstream, const T* row, int x, float (&sums)[V]) const {
    const bool unmasked = !Product && !p.mask_left;
    for (int first = 0; first < p.levels; first += kLevels) {
      const Window<T, V, -1> right(p, row, x - p.disparity(first), Product);
      Pack<T, V> gradients[kLevels];  // loading before adding keeps kLevels loads in flight
      UNROLL for (int l = 0; l < kLevels; ++l, upstream += p.level_stride) {
        gradients[l] = load<V>(upstream + x, first + l < p.levels);
      }
      UNROLL for (int l = 0; l < kLevels; ++l) {
        UNROLL for (int v = 0; v < V; ++v) {
          const bool live = first + l < p.levels && (unmasked || right.has(l, v));
          if (live) sums[v] += gradients[l][v] * (Product ? float(right.at(l, v)) : 1.0f);
        }
      }
    }
  }

  // Right pixel x met left pixel x + d in column x + d.
  ANYWHERE void gather_right(const T* upstream, const T* row, int x, float (&sums)[V]) const {
    for (int first = 0; first < p.levels; first += kLevels) {
      const int origin = x + p.disparity(first);
      const Window<T, V, 1> left(p, row, origin, Product);
      UNROLL for (int l = 0; l < kLevels; ++l, upstream += p.level_stride) {
        // Level l reads at most two of this window's packs; the compiler drops the other loads.
        const Window<T, V, 1> gradient(p, upstream, origin, first + l < p.levels);
        UNROLL for (int v = 0; v < V; ++v) {
          const float partner = Product ? float(left.at(l, v)) : 1.0f;
          if (first + l < p.levels) sums[v] += float(gradient.at(l, v)) * partner;
        }
      }
    }
  }
};

}  // namespace stereo_accel::planar
