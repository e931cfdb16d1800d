// What the binding and the kernels share. No PyTorch header is included anywhere, so one build
// serves every PyTorch release.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace stereo_accel {

enum class Dtype { float32, float16, bfloat16 };
enum class Kind { concat, difference, correlation };

// Every tensor of a call is dense, and in the same layout.
struct Problem {
  Dtype dtype;
  Kind kind;
  bool channels_last, mask_left;
  int batch, channels, height, width, groups;
  int start, step, levels;  // level i has disparity start + i * step
};

// The forward pass writes `volume`. The backward pass reads the volume's gradient from it.
struct Pointers {
  std::uintptr_t left, right, volume, left_gradient, right_gradient;
};

// On the host, a loop runs the kernels' threads one by one, which tests them without a GPU.
struct Target {
  bool host;
  std::uintptr_t stream;
};

void cost_volume_forward(const Problem&, const Pointers&, const Target&);
void cost_volume_backward(const Problem&, const Pointers&, const Target&);

// Why the kernels cannot run on the current device, or an empty string.
std::string device_error();
std::vector<int> architectures();

}  // namespace stereo_accel
