// mma and wgmma. Products are added in float32, to nearest; the hardware truncates some sums.
#include <immintrin.h>

#include "machine.h"

namespace {

enum Format { BF16, F16, TF32 };

// 16 bytes of elements: eight halves, or four TF32 numbers, whose last 13 bits the hardware
// ignores.
template <Format format>
inline void widen(const void* from, float* to) {
  __m128i x = _mm_loadu_si128(static_cast<const __m128i*>(from));
  if (format == TF32) {
    _mm_storeu_ps(to, _mm_castsi128_ps(_mm_and_si128(x, _mm_set1_epi32(~0x1fff))));
  } else {
    _mm256_storeu_ps(
        to, format == F16 ? _mm256_cvtph_ps(x)
                          : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(x), 16)));
  }
}

// Registers hold an operand as blocks of 8 rows by 16 bytes: down the rows first, then along K.
template <Format format>
inline void gather(Warp& w, const int* slots, int count, int blocks_down, float (*to)[16]) {
  for (int i = 0; i < count; i++) {
    for (int row = 0; row < 8; row++) {
      widen<format>(w.r[slots[i]].lane + 4 * row,
                    &to[i % blocks_down * 8 + row][i / blocks_down * (format == TF32 ? 4 : 8)]);
    }
  }
}

// One 16x8 tile: d = a b' + c, with b given as [n][k].
inline void multiply(Warp& w, const float (*a)[16], const float (*b)[16], int depth, const int* c,
                     const int* d, bool accumulate) {
  __m256 columns[16];
  const __m256i order =
      _mm256_setr_epi32(0, 32, 64, 96, 16, 48, 80, 112);  // even columns, then odd
  for (int k = 0; k < depth; k++) columns[k] = _mm256_i32gather_ps(&b[0][k], order, 4);
  __m256 sums[16];
  for (int half = 0; half < 2; half++) {
    float *even = (float*)w.r[c[2 * half]].lane, *odd = (float*)w.r[c[2 * half + 1]].lane;
    __m256 rows[8];
    for (int row = 0; row < 8; row++) {
      rows[row] =
          accumulate ? _mm256_loadu2_m128(odd + 4 * row, even + 4 * row) : _mm256_setzero_ps();
    }
    for (int k = 0; k < depth; k++)
#pragma GCC unroll 8
      for (int row = 0; row < 8; row++)
        rows[row] = _mm256_fmadd_ps(_mm256_set1_ps(a[8 * half + row][k]), columns[k], rows[row]);
    for (int row = 0; row < 8; row++) sums[8 * half + row] = rows[row];
  }
  for (int row = 0; row < 16; row++) {
    _mm256_storeu2_m128((float*)w.r[d[row / 8 * 2 + 1]].lane + row % 8 * 4,
                        (float*)w.r[d[row / 8 * 2]].lane + row % 8 * 4, sums[row]);
  }
}

template <Format format>
void mma(Warp& w, Instruction& in, u32) {
  alignas(32) float a[16][16], b[8][16];
  const int *d = in.list.data(), steps = in.a;
  gather<format>(w, d + 4, 2 * steps, 2, a);
  gather<format>(w, d + 4 + 2 * steps, steps, 1, b);
  multiply(w, a, b, steps * (format == TF32 ? 4 : 8), d + 4 + 3 * steps, d, true);
}

// Eight rows from `first` of the matrix that a descriptor points to in shared memory, as [row][k].
template <Format format>
void fetch(Warp& w, u64 descriptor, bool transposed, u32 first, float (*to)[16]) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4,
            stride = (descriptor >> 32 & 0x3fff) << 4;
  const u32 mode = descriptor >> 62, span = mode ? 256 >> mode : 16;  // bytes in a swizzled row
  auto chunk = [&](u32 address) {
    address ^= (address >> 7 & (span / 16 - 1)) << 4;
    if (address + 16 > w.shared_bytes)
      throw Fault(700, "a matrix descriptor points outside shared memory");
    return w.shared + address;
  };
  if (!transposed) {
    for (u32 row = 0; row < 8; row++) {
      for (u32 step = 0; step < 2; step++) {
        widen<format>(chunk(start + first / 8 * stride + row * span + step * (mode ? 16 : leading)),
                      &to[row][step * (format == TF32 ? 4 : 8)]);
      }
    }
    return;
  }
  for (u32 k = 0; k < 16; k++) {
    float column[8];
    widen<format>(chunk(start + 2 * first % span + 2 * first / span * (mode ? leading : stride) +
                        k % 8 * span + k / 8 * (mode ? stride : leading)),
                  column);
    for (int row = 0; row < 8; row++) to[row][k] = column[row];
  }
}

// Each warp computes its own 16 rows, at once.
template <Format format>
void wgmma(Warp& w, Instruction& in, u32) {
  alignas(32) float a[16][16], b[8][16];
  const int* d = in.list.data();
  if (in.o[0] < 0)
    gather<format>(w, d + in.a, 4, 2, a);
  else
    for (int half = 0; half < 2; half++)
      fetch<format>(w, w.get<u64>(in.o[0], 0), in.b, w.index % 4 * 16 + 8 * half, a + 8 * half);
  for (int tile = 0; tile < in.a / 4; tile++) {
    fetch<format>(w, w.get<u64>(in.o[1], 0), in.c, 8 * tile, b);
    multiply(w, a, b, format == TF32 ? 8 : 16, d + 4 * tile, d + 4 * tile, w.r[in.o[2]].lane[0]);
  }
}

}  // namespace

bool decode_tensor(Statement& s, Instruction& in) {
  const std::string& op = s.words[0];
  if (op != "mma" && op != "wgmma") return false;
  in.flow = Flow::collective;
  if (op == "wgmma" && !s.has("mma_async")) return in.run = [](Warp&, Instruction&, u32) {};
  const Format format = s.has("bf16") ? BF16 : s.has("tf32") ? TF32 : F16;
  if (!s.has("f32") || (format == F16 && !s.has("f16"))) return false;
  auto add = [&](int i) {
    for (auto& name : s.operands[i]) in.list.push_back(s.slot(name));
  };
  if (op == "mma") {
    for (int i = 0; i < 4; i++) add(i);
    in.a = s.operands[2].size();
    return in.run = format == BF16 ? mma<BF16> : format == F16 ? mma<F16> : mma<TF32>;
  }
  bool in_registers = s.operands[1].size() > 1;
  add(0);
  in.a = in.list.size();
  if (in_registers) add(1);
  in.o[0] = in_registers ? -1 : s.at(1);
  in.o[1] = s.at(2);
  in.o[2] = s.at(3);
  if (number(s.operands[4][0]) != 1 || number(s.operands[5][0]) != 1) return false;
  if (format != TF32) {
    in.b = !in_registers && number(s.operands[6][0]);
    in.c = number(s.operands.back()[0]);
  }
  return in.run = format == BF16 ? wgmma<BF16> : format == F16 ? wgmma<F16> : wgmma<TF32>;
}
