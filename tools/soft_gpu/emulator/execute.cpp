// Runs a grid: one block at a time, and each warp until its next barrier.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "machine.h"

bool profiling;
std::unordered_set<u64> sectors_in_l1;
Region recent_region;
int launch_device;

namespace {

// Lanes that have branched apart run lowest address first, and join where they meet.
bool next_path(Warp& w, Warp::Path& path, int& others) {
  if (w.paths.empty()) return false;
  path = *std::min_element(w.paths.begin(), w.paths.end(), [](auto& a, auto& b) {
    return std::pair(a.blocked, a.pc) < std::pair(b.blocked, b.pc);
  });
  std::erase_if(
      w.paths, [&](auto& other) { return other.pc == path.pc && (path.mask |= other.mask, true); });
  others = INT32_MAX;
  for (auto& other : w.paths)
    if (!other.blocked) others = std::min(others, other.pc);
  return true;
}

// Returns false once the warp has ended.
bool run_to_barrier(Kernel& kernel, Warp& w) {
  Warp::Path path;
  for (int others; next_path(w, path, others);) {
    for (path.blocked = false; path.mask; path.pc++) {
      Instruction& in = kernel.code[path.pc];
      bool together = in.flow == Flow::collective || in.flow == Flow::barrier;
      if (others != INT32_MAX && (together || path.pc >= others) &&
          (together || path.pc == others ||
           !std::any_of(w.paths.begin(), w.paths.end(), [](auto& p) { return p.blocked; }))) {
        w.paths.push_back({path.pc, path.mask, together && path.pc != others});
        break;
      }
      u32 mask = path.mask;
      if (in.guard >= 0) {
        u32 holds = 0;
        for (u32 l = 0; l < 32; l++) holds |= (w.r[in.guard].lane[l] & 1) << l;
        mask &= in.negated ? ~holds : holds;
      }
      in.n.runs++;
      if (!mask) continue;
      if (in.flow <= Flow::collective) {
        try {
          in.run(w, in, mask);
        } catch (Fault& fault) {
          throw Fault(fault.code, std::string(fault.what()) + ", at " + in.source + " (" +
                                      in.text.substr(0, 90) + ")");
        }
      } else if (in.flow == Flow::barrier) {
        w.paths.push_back({path.pc + 1, path.mask, false});
        return true;
      } else if (in.flow == Flow::exit) {
        path.mask &= ~mask;
      } else if (mask == path.mask) {
        path.pc = in.o[0] - 1;
      } else {
        w.paths.push_back({in.o[0], mask, false});
        w.paths.push_back({path.pc + 1, path.mask & ~mask, false});
        break;
      }
    }
  }
  return false;
}

std::string profile_of(const char* folder, Kernel& kernel, const Launch& launch, u64 blocks,
                       u64 ran) {
  using std::to_string;
  std::string module = to_string(std::hash<std::string>{}(kernel.ptx)) + ".ptx", lines;
  if (FILE* file = fopen((std::string(folder) + "/" + module).c_str(), "wx")) {
    fputs(kernel.ptx.c_str(), file);
    fclose(file);
  }
  for (auto& in : kernel.code) {
    if (!in.n.runs) continue;
    lines += (lines.empty() ? "[" : ",[") + to_string(in.ptx_line) + "," + to_string(in.n.runs);
    if (in.n.wavefronts) {
      for (u64 count : {in.n.wavefronts, in.n.least_wavefronts, in.n.bytes, in.n.sectors,
                        in.n.past_l1, in.n.lowest, in.n.highest}) {
        lines += "," + to_string(count);
      }
    }
    lines += "]";
  }
  return R"({"name":")" + kernel.name + R"(","module":")" + module + R"(","blocks":)" +
         to_string(blocks) + R"(,"ran":)" + to_string(ran) + R"(,"threads":)" +
         to_string(launch.block[0] * launch.block[1] * launch.block[2]) + R"(,"shared":)" +
         to_string(launch.shared_bytes + kernel.static_shared) + R"(,"lines":[)" + lines + "]}\n";
}

void append(const char* folder, const std::string& line) {
  FILE* file = fopen((std::string(folder) + "/launches.jsonl").c_str(), "a");
  fputs(line.c_str(), file);
  fclose(file);
}

// What a launch's counts depend on: all but its pointers.
std::string signature(Kernel& kernel, Launch launch) {
  for (auto [offset, size] : kernel.parameters) {
    for (int at = offset; at + 8 <= offset + size; at += 8)
      if (region_of(*(u64*)&launch.parameters[at]).end) memset(&launch.parameters[at], 0, 8);
  }
  return std::to_string(u64(&kernel)) + std::string((char*)launch.grid, 12) +
         std::string(launch.parameters.begin(), launch.parameters.end());
}

}  // namespace

void execute(Kernel& kernel, const Launch& launch) {
  static u64 launches;
  static std::vector<Slot> registers;
  static std::vector<u8> shared;
  // Every other launch runs its blocks and warps backwards, so that a race shows as a changing
  // result.
  const bool backwards = launches++ & 1;
  const u32 threads = launch.block[0] * launch.block[1] * launch.block[2],
            count = (threads + 31) / 32;
  const u64 blocks = u64(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  const char *profile = getenv("SOFT_GPU_PROFILE"), *sample = getenv("SOFT_GPU_SAMPLE");
  const u64 ran = sample ? std::min<u64>(blocks, atoi(sample)) : blocks;
  profiling = profile;
  launch_device = launch.device;
  recent_region = {};
  static std::map<std::string, std::string> sampled;
  if (sample && !profile) return;
  if (sample && sampled.count(signature(kernel, launch)))
    return append(profile, sampled[signature(kernel, launch)]);
  if (profiling)
    for (auto& in : kernel.code) in.n = {};
  registers.resize(std::max(registers.size(), size_t(count) * kernel.slots));
  shared.resize(launch.shared_bytes + kernel.static_shared);

  std::vector<Warp> warps(count);
  for (u32 i = 0; i < count; i++) {
    Warp& w = warps[i] = {&registers[size_t(i) * kernel.slots], shared.data(), u32(shared.size()),
                          launch.parameters.data(), int(i)};
    for (u32 l = 0, t = 32 * i; l < 32; l++, t++) {
      for (auto [value, slot] : kernel.constants) {
        w.r[slot].lane[l] = value;
        w.r[slot + 1].lane[l] = value >> 32;
      }
      for (u32 axis = 0, rest = t; axis < 3; rest /= launch.block[axis++]) {
        w.r[TID_X + axis].lane[l] = rest % launch.block[axis];
        w.r[NTID_X + axis].lane[l] = launch.block[axis];
        w.r[NCTAID_X + axis].lane[l] = launch.grid[axis];
      }
      w.r[LANEID].lane[l] = l;
      w.alive |= u32(t < threads) << l;
    }
  }
  if (backwards) std::reverse(warps.begin(), warps.end());
  auto run_block = [&](u64 block) {
    sectors_in_l1.clear();
    std::fill(shared.begin(), shared.end(), 0xff);  // NaN in every float type
    for (Warp& w : warps) {
      w.paths = {{0, w.alive, false}};
      for (u64 axis = 0, rest = block; axis < 3; rest /= launch.grid[axis++])
        std::fill_n(w.r[CTAID_X + axis].lane, 32, rest % launch.grid[axis]);
    }
    for (bool running = true; running;) {
      running = false;
      for (Warp& w : warps) running |= run_to_barrier(kernel, w);
    }
  };
  if (ran < blocks) {  // the two ends show only how far the addresses reach
    run_block(0);
    run_block(blocks - 1);
    for (auto& in : kernel.code) in.n = {.lowest = in.n.lowest, .highest = in.n.highest};
  }
  // A sample is spread by the golden ratio, so that it does not keep step with rows of tiles.
  for (u64 step = 0; step < ran; step++) {
    run_block(ran < blocks
                  ? u64((unsigned __int128)((step + 1) * 0x9e3779b97f4a7c15) * blocks >> 64)
              : backwards ? blocks - 1 - step
                          : step);
  }
  if (profiling) {
    append(profile,
           sampled[signature(kernel, launch)] = profile_of(profile, kernel, launch, blocks, ran));
  }
}
