// Loads, stores, copies and atomics. Every address is checked for its bounds and alignment.
#include <algorithm>
#include <cstdio>
#include <utility>

#include "machine.h"

namespace {

enum Space { GLOBAL, SHARED, PARAMETER };

[[noreturn]] void fault(int code, const char* what, u64 address, u32 bytes) {
  char text[200];
  snprintf(text, sizeof text, "%s: %u bytes at 0x%lx", what, bytes, address);
  throw Fault(code, text);
}

template <Space space>
inline u8* locate(Warp& w, int slot, s64 offset, u32 l, u32 bytes, u32 alignment) {
  u64 address = space == GLOBAL ? w.get<u64>(slot, l) + offset : u32(w.r[slot].lane[l] + offset);
  if (address & (alignment - 1)) fault(716, "misaligned address", address, alignment);
  if (space == PARAMETER) return const_cast<u8*>(w.parameters) + address;
  if (space == SHARED) {
    if (address + bytes > w.shared_bytes) fault(700, "outside shared memory", address, bytes);
    return w.shared + address;
  }
  if (address < recent_region.begin || address + bytes > recent_region.end) {
    Region found = region_of(address);
    if (address + bytes > found.end) fault(700, "outside any allocation", address, bytes);
    if (found.device >= 0 && found.device != launch_device)
      fault(700, "on another card", address, bytes);
    recent_region = found;
  }
  return reinterpret_cast<u8*>(address);
}

// A request costs one 32-byte sector for each that it touches.
void count_global(Warp& w, Instruction& in, int slot, s64 offset, u32 mask, u32 bytes) {
  u64 sectors[32], n = 0;
  EACH_LANE (l, mask) {
    sectors[n++] = (w.get<u64>(slot, l) + offset) / 32;
  }
  std::sort(sectors, sectors + n);
  in.n.bytes += n * bytes;
  n = std::unique(sectors, sectors + n) - sectors;
  in.n.sectors += n;
  for (u64 i = 0; i < n; i++) {
    in.n.past_l1 += in.c || sectors_in_l1.insert(sectors[i]).second;
    in.n.wavefronts +=
        i == 0 || sectors[i] / 4 != sectors[i - 1] / 4;  // one for each 128-byte line
    in.n.lowest = std::min(in.n.lowest, 32 * sectors[i]);
    in.n.highest = std::max(in.n.highest, 32 * sectors[i] + 32);
  }
  in.n.least_wavefronts += (n + 3) / 4;
}

// Lanes are served 128 bytes' worth at a time, in as many passes as the busiest bank has different
// words.
void count_shared(Warp& w, Instruction& in, int slot, s64 offset, u32 mask, u32 bytes) {
  std::vector<u32> all;
  u32 together = std::min(32u, 128 / bytes), passes = 0;
  auto busiest = [](std::vector<u32>& words) {
    std::sort(words.begin(), words.end());
    words.erase(std::unique(words.begin(), words.end()), words.end());
    u32 load[32] = {}, most = 0;
    for (u32 word : words) most = std::max(most, ++load[word % 32]);
    return most;
  };
  for (u32 first = 0; first < 32; first += together) {
    std::vector<u32> words;
    EACH_LANE (l, mask & ~0u >> (32 - together) << first) {
      for (u32 byte = 0; byte < bytes; byte += 4)
        words.push_back((w.r[slot].lane[l] + offset + byte) / 4);
    }
    passes += busiest(words);
    all.insert(all.end(), words.begin(), words.end());
  }
  u32 merged = busiest(all), least = (all.size() + 31) / 32;
  if (merged == 1) passes = 1;  // a broadcast
  in.n.wavefronts += passes;
  in.n.least_wavefronts += least;
}

template <Space space>
void count(Warp& w, Instruction& in, u32 mask, u32 bytes) {
  if (profiling && space != PARAMETER)
    (space == GLOBAL ? count_global : count_shared)(w, in, in.o[0], in.offset, mask, bytes);
}

template <Space space, class T, int N>
void load(Warp& w, Instruction& in, u32 mask) {
  count<space>(w, in, mask, N * sizeof(T));
  const int* to = in.list.data();
  EACH_LANE (l, mask) {
    T values[N];
    memcpy(values, locate<space>(w, in.o[0], in.offset, l, sizeof values, sizeof values),
           sizeof values);
    for (int i = 0; i < N; i++) {
      w.r[to[i]].lane[l] = values[i];
      if (in.a) w.r[to[i] + 1].lane[l] = u64(values[i]) >> 32;
    }
  }
}

template <Space space, class T, int N>
void write(Warp& w, Instruction& in, u32 mask) {
  count<space>(w, in, mask, N * sizeof(T));
  const int* from = in.list.data();
  EACH_LANE (l, mask) {
    T values[N];
    for (int i = 0; i < N; i++) values[i] = w.get<T>(from[i], l);
    memcpy(locate<space>(w, in.o[0], in.offset, l, sizeof values, sizeof values), values,
           sizeof values);
  }
}

template <Space space, class T>
void choose(Instruction& in, bool loads) {
  size_t n = in.list.size();
  if (n == 1) in.run = loads ? load<space, T, 1> : write<space, T, 1>;
  if (n == 2) in.run = loads ? load<space, T, 2> : write<space, T, 2>;
  if (n == 4) in.run = loads ? load<space, T, 4> : write<space, T, 4>;
  if (n == 8) in.run = loads ? load<space, T, 8> : write<space, T, 8>;
}

template <Space space>
void choose(Instruction& in, bool loads, const std::string& type) {
  if (type == "s8") return choose<space, s8>(in, loads);
  if (type == "s16") return choose<space, s16>(in, loads);
  if (type == "s32") return choose<space, s32>(in, loads);
  if (type.ends_with("16")) return choose<space, u16>(in, loads);
  if (type.ends_with("32")) return choose<space, u32>(in, loads);
  if (type.ends_with("64")) return choose<space, u64>(in, loads);
  if (type.size() == 2) return choose<space, u8>(in, loads);
}

// The copy is made at once, which is the earliest that the hardware may make it.
void copy_async(Warp& w, Instruction& in, u32 mask) {
  u32 bytes = in.a, reading = 0;
  EACH_LANE (l, mask) {
    u32 wanted = std::min(w.r[in.o[2]].lane[l], bytes);
    u8* to = locate<SHARED>(w, in.o[0], in.offset, l, bytes, bytes);
    if (wanted) reading |= 1u << l;
    if (wanted == 16)
      memcpy(to, locate<GLOBAL>(w, in.o[1], in.second_offset, l, 16, 16), 16);
    else if (memset(to, 0, bytes), wanted)
      memcpy(to, locate<GLOBAL>(w, in.o[1], in.second_offset, l, wanted, bytes), wanted);
  }
  if (profiling) {  // reading a line and writing shared memory overlap, so the dearer counts
    auto before = in.n;
    count_shared(w, in, in.o[0], in.offset, mask, bytes);
    u64 writing = std::exchange(in.n.wavefronts, before.wavefronts), least = in.n.least_wavefronts;
    count_global(w, in, in.o[1], in.second_offset, reading, bytes);
    in.n.wavefronts = std::max(in.n.wavefronts, writing);
    in.n.least_wavefronts = least;
  }
}

// A register of a warp is an 8x8 matrix of halves, and lanes 8i to 8i+7 hold the addresses of
// matrix i's rows.
template <bool loads>
void matrices(Warp& w, Instruction& in, u32) {
  count<SHARED>(w, in, ~0u >> (32 - 8 * in.list.size()), 16);
  u8* rows[32];
  for (u32 l = 0; l < 8 * in.list.size(); l++)
    rows[l] = locate<SHARED>(w, in.o[0], in.offset, l, 16, 16);
  for (size_t i = 0; i < in.list.size(); i++) {
    u16* held = reinterpret_cast<u16*>(w.r[in.list[i]].lane);
    for (int row = 0; row < 8; row++) {
      u16* stored = reinterpret_cast<u16*>(rows[8 * i + row]);
      if (!in.a) {
        memcpy(loads ? held + 8 * row : stored, loads ? stored : held + 8 * row, 16);
      } else {
        for (int column = 0; column < 8; column++)
          if (loads)
            held[8 * column + row] = stored[column];
          else
            stored[column] = held[8 * column + row];
      }
    }
  }
}

template <class T>
void atomic(Warp& w, Instruction& in, u32 mask) {
  count<GLOBAL>(w, in, mask, sizeof(T));
  EACH_LANE (l, mask) {
    T* at = reinterpret_cast<T*>(locate<GLOBAL>(w, in.o[0], in.offset, l, sizeof(T), sizeof(T)));
    T old = *at, x = w.get<T>(in.o[2], l),
      results[] = {T(old + x), std::min(old, x), std::max(old, x), x};
    *at = results[in.a];
    for (u32 half = 0; half < sizeof(T) / 4; half++)
      memcpy(&w.r[in.o[1] + half].lane[l], (u8*)&old + 4 * half, 4);
  }
}

}  // namespace

bool decode_memory(Statement& s, Instruction& in) {
  const std::string &op = s.words[0], &type = s.words.back();
  auto offset = [&](int i) { return s.operands[i].size() > 1 ? number(s.operands[i][1]) : 0; };
  if (op == "fence" || op == "membar" || op == "createpolicy" || op == "prefetch" ||
      op == "griddepcontrol" || s.has("commit_group") || s.has("wait_group") || s.has("wait_all")) {
    in.run = [](Warp&, Instruction&, u32) {};
  } else if (op == "cp" && (s.has("ca") || s.has("cg"))) {
    in.o[0] = s.at(0);
    in.o[1] = s.at(1);
    in.o[2] = s.at(s.operands.size() > 3u + s.has("L2::cache_hint") ? 3 : 2);
    in.offset = offset(0);
    in.second_offset = offset(1);
    in.a = number(s.operands[2][0]);
    in.c = s.has("cg");
    in.run = copy_async;
  } else if (op == "ld" || op == "st" ||
             ((op == "ldmatrix" || op == "stmatrix") && s.has("m8n8"))) {
    bool loads = op[0] == 'l';
    for (auto& name : s.operands[!loads]) in.list.push_back(s.slot(name));
    in.o[0] = s.at(loads);
    in.offset = offset(loads);
    in.a = s.is_wide(s.operands[!loads][0]);
    in.c = !loads;  // stores go past L1
    if (op.size() > 2) {
      in.a = s.has("trans");
      in.flow = Flow::collective;
      in.run = loads ? matrices<true> : matrices<false>;
    } else if (s.has("shared")) {
      choose<SHARED>(in, loads, type);
    } else if (s.has("param")) {
      choose<PARAMETER>(in, loads, type);
    } else if (!s.has("local") && !s.has("const")) {
      choose<GLOBAL>(in, loads, type);
    }
  } else if ((op == "atom" || op == "red") && s.has("global") && !s.has("v2") && !s.has("v4")) {
    int returns = op == "atom";
    in.o[0] = s.at(returns);
    in.offset = offset(returns);
    in.o[1] = returns ? s.at(0) : int(SINK);
    in.o[2] = s.at(returns + 1);
    in.a = s.has("add") ? 0 : s.has("min") ? 1 : s.has("max") ? 2 : s.has("exch") ? 3 : -1;
    if (in.a >= 0) {
      in.run = type == "f32"                    ? atomic<float>
               : type == "s32"                  ? atomic<s32>
               : type == "u32" || type == "b32" ? atomic<u32>
               : type == "u64"                  ? atomic<u64>
                                                : nullptr;
    }
  }
  return in.run;
}
