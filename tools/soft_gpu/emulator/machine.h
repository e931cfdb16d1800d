// A decoded PTX kernel, and the state of the warps that run it.
#pragma once
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <unordered_set>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

// One 32-bit register of a warp. A 64-bit register is two of these, the low half first.
struct alignas(32) Slot {
  u32 lane[32];
};

struct Fault : std::runtime_error {
  int code;  // CUDA's error number

  Fault(int code, const std::string& what) : runtime_error(what), code(code) {}
};

struct Warp {
  struct Path {
    int pc;
    u32 mask;
    bool blocked;
  };

  Slot* r;
  u8* shared;
  u32 shared_bytes;
  const u8* parameters;
  int index;
  u32 alive;
  std::vector<Path> paths;

  template <class T>
  T get(int slot, int l) const {
    if constexpr (sizeof(T) == 8)
      return std::bit_cast<T>(r[slot].lane[l] | u64(r[slot + 1].lane[l]) << 32);
    else if constexpr (sizeof(T) == 4)
      return std::bit_cast<T>(r[slot].lane[l]);
    else
      return T(r[slot].lane[l]);
  }
};

enum class Flow : u8 { next, collective, barrier, branch, exit };

struct Instruction {
  void (*run)(Warp&, Instruction&, u32 mask) = nullptr;
  int o[5] = {};          // operand slots, or a branch's target
  std::vector<int> list;  // the slots of vector operands
  s64 offset = 0, second_offset = 0;
  int a = 0, b = 0, c = 0;  // settings of the opcode
  int guard = -1;
  bool negated = false;
  Flow flow = Flow::next;
  int ptx_line = 0;
  std::string source, text;

  struct Counts {  // while profiling; `past_l1` are the sectors that the block's L1 cache cannot
                   // serve
    u64 runs = 0, bytes = 0, sectors = 0, past_l1 = 0, wavefronts = 0, least_wavefronts = 0,
        lowest = ~0ul, highest = 0;
  } n;
};

enum Special {
  TID_X,
  TID_Y,
  TID_Z,
  NTID_X,
  NTID_Y,
  NTID_Z,
  CTAID_X,
  CTAID_Y,
  CTAID_Z,
  NCTAID_X,
  NCTAID_Y,
  NCTAID_Z,
  LANEID,
  SINK,
  SPECIALS = SINK + 2
};

struct Kernel {
  std::string name, ptx;
  std::vector<Instruction> code;
  std::vector<std::pair<int, int>> parameters;  // offset and size
  std::map<u64, int> constants;                 // value and slot
  int slots = SPECIALS, parameter_bytes = 0, static_shared = 0, threads = 0, device = -1;
};

// One statement, split into words. `slot` gives any register, number or symbol a place.
struct Statement {
  std::vector<std::string> words;                  // "ld", "global", "v4", "b32"
  std::vector<std::vector<std::string>> operands;  // a vector has several, an address two
  virtual int slot(const std::string& operand) = 0;
  virtual bool is_wide(const std::string& operand) = 0;

  bool has(const std::string& word) const {
    for (auto& each : words)
      if (each == word) return true;
    return false;
  }

  int at(size_t index) { return slot(operands.at(index).at(0)); }
};

struct Launch {
  u32 grid[3], block[3], shared_bytes;
  std::vector<u8> parameters;
  int device;
};

struct Region {
  u64 begin, end;
  int device;
};  // pinned host memory has device -1

void parse(Kernel&);
bool decode_arithmetic(Statement&, Instruction&);
bool decode_memory(Statement&, Instruction&);
bool decode_tensor(Statement&, Instruction&);
void execute(Kernel&, const Launch&);
Region region_of(u64 address);
s64 number(const std::string&);

extern bool profiling;
extern std::unordered_set<u64> sectors_in_l1;
extern Region recent_region;
extern int launch_device;

inline float from_bf16(u32 x) { return std::bit_cast<float>(x << 16); }

inline u32 to_bf16(float x) {
  u32 bits = std::bit_cast<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_f16(u32 x) { return std::bit_cast<_Float16>(u16(x)); }

inline u32 to_f16(float x) { return std::bit_cast<u16>(_Float16(x)); }

inline void store(Warp& w, int slot, const u32* values, u32 mask) {
  if (mask == ~0u) return void(memcpy(w.r[slot].lane, values, sizeof(Slot)));
  for (u32 l = 0; l < 32; l++) w.r[slot].lane[l] = mask >> l & 1 ? values[l] : w.r[slot].lane[l];
}

#define EACH_LANE(l, mask) \
  for (u32 rest_ = (mask), l; rest_ && (l = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)
