"""The time of one launch, from the load on each pipe and the latency of one block."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from soft_gpu.estimator.assembly import Instruction, assemble, block_runs, find_loops, read_ptx
from soft_gpu.estimator.cards import Card
from soft_gpu.estimator.schedule import block_clocks, tensor_clocks

LAUNCH_GAP = 1.5  # microseconds between a graph's kernels
DRAM_LATENCY = 650  # clocks
SMOOTHNESS = 3  # the power of the smooth maximum
LOCKSTEP = 0.75  # fitted to the calibration timings
SPECIAL = {"MUFU", "F2F", "I2F", "F2I", "FRND", "POPC", "FLO"}
INTEGER = {
    *("IADD3", "LOP3", "SHF", "ISETP", "SEL", "FSEL", "FSETP", "PRMT", "LEA", "FMNMX", "IMNMX"),
    *("VIMNMX", "MOV", "PLOP3", "IABS", "F2FP", "I2FP", "SGXT", "P2R", "R2P", "CS2R", "VIADD"),
}
FLOAT = {"FFMA", "FMUL", "FADD", "HFMA2", "HADD2", "HMUL2"}

Launch = dict[str, Any]  # as `profile_of` in the emulator, or `log_library_call`, writes it


class Access(NamedTuple):
    """What the emulator counted for one load or store of the PTX."""

    ptx_line: int
    runs: int
    wavefronts: int
    least_wavefronts: int
    bytes: int
    sectors: int
    sectors_past_l1: int
    lowest: int
    highest: int


@dataclass
class Estimate:
    microseconds: float
    floors: dict[str, float]  # the microseconds that each pipe, or latency, would take alone
    bytes: float
    registers: int = 0
    spilled: int = 0
    warps: int = 0  # resident on a multiprocessor
    instructions: Counter[str] = field(default_factory=Counter)  # by source line
    wasted_wavefronts: Counter[str] = field(default_factory=Counter)


def kernel_time(launch: Launch, card: Card) -> Estimate:
    code, registers, spilled = assemble(launch["module"], launch["name"], card.arch)
    ptx, sources = read_ptx(launch["module"])
    blocks, sampled, warps = launch["blocks"], launch["ran"], launch["threads"] // 32
    loops = find_loops(code)
    runs = block_runs(code, loops, {line[0]: line[1] for line in launch["lines"]}, ptx)
    accesses = {line[0]: Access(*line) for line in launch["lines"] if len(line) > 2}.values()

    load, instructions, wasted, spill_bytes = Counter(), Counter(), Counter(), 0.0  # for one block
    for basic_block, count in zip(code, runs, strict=True):
        for op in basic_block.instructions:
            for pipe, clocks in _pipe_clocks(op, card).items():
                load[pipe] += clocks * count / sampled
            instructions[sources[op.ptx_line]] += count / sampled * blocks
            if op.name in ("LDL", "STL"):
                spill_bytes += count / sampled * _words(op) * 128
    for each in accesses:
        load["L1"] += each.wavefronts / sampled
        wasted[sources[each.ptx_line]] += (
            (each.wavefronts - each.least_wavefronts) / sampled * blocks
        )

    stores = [each for each in accesses if each.sectors and "st.global" in ptx[each.ptx_line]]
    loads = [each for each in accesses if each.sectors and "st.global" not in ptx[each.ptx_line]]
    moved = _footprint(loads, blocks / sampled) + _footprint(stores, blocks / sampled)
    from_dram = moved * min(1.0, max(0.0, moved / card.l2_bytes - 0.5))
    from_l2 = sum(each.sectors_past_l1 for each in accesses) / sampled * 32 + spill_bytes
    busy = min(card.multiprocessors, blocks)
    load["L2"] = from_l2 / min(64, card.l2_rate / card.mhz / busy)
    load["DRAM"] = from_dram / blocks / (card.dram_rate / card.mhz / busy)

    memory_latency = DRAM_LATENCY * (0.5 + 0.5 * from_dram / max(moved, 1))
    alone = zip(block_clocks(code, runs, loops, card, memory_latency), runs, strict=True)
    latency = sum(clocks * count for clocks, count in alone) / sampled / warps
    # A block's warps keep step at its barriers, so they wait for each other's use of the pipes too.
    latency += LOCKSTEP * (load["issue"] * max(0, 1 - 4 / warps) + load["L1"])

    def wave(resident: int) -> float:  # a smooth maximum, as pipes and waits overlap only in part
        times = latency, *(resident * clocks for clocks in load.values())
        return sum(time**SMOOTHNESS for time in times) ** (1 / SMOOTHNESS)

    resident = _resident_blocks(registers, warps, launch["shared"], card)
    full_waves, rest = divmod(blocks / card.multiprocessors, resident)
    total = full_waves * wave(resident)
    if rest:
        total += wave(math.ceil(rest)) * (rest / math.ceil(rest) if full_waves else 1)
    share = blocks / busy
    floors = {pipe: share * clocks / card.mhz for pipe, clocks in load.items()}
    floors["latency"] = max(1, share / resident) * latency / card.mhz
    warps *= min(resident, math.ceil(share))
    microseconds = LAUNCH_GAP + total / card.mhz
    return Estimate(microseconds, floors, moved, registers, spilled, warps, instructions, wasted)


def library_time(call: Launch, card: Card) -> Estimate:
    """A guess from cuDNN's measured rates on the H100, which fall with the narrowest side."""
    share = min(0.55, call["side"] / 150 if call["side"] > 8 else 0.02)
    rate = min(4096 * share, 0.8 * card.tensor_rate) * card.multiprocessors * card.mhz
    bandwidth = card.dram_rate if call["bytes"] > card.l2_bytes else card.l2_rate
    floors = {
        "tensor": call["flops"] / (rate * 2 / call["size"]),
        "DRAM": call["bytes"] / bandwidth / 0.85,
    }
    return Estimate(LAUNCH_GAP + 1 + max(floors.values()), floors, call["bytes"])


def _pipe_clocks(op: Instruction, card: Card) -> dict[str, float]:
    """What one warp's instruction takes of each of a multiprocessor's pipes."""
    clocks = {"issue": 1 / 4}
    if op.name in INTEGER:
        clocks["integer"] = 1 / 2
    elif op.name in FLOAT or op.name == "IMAD":
        clocks["float"] = 1 / (2 if op.name == "IMAD" else card.fp32_rate)
    elif op.name in SPECIAL:
        clocks["special"] = 2
    elif op.name in ("SHFL", "LDL", "STL"):
        clocks["L1"] = _words(op)
    elif op.name in ("HMMA", "HGMMA"):
        clocks["tensor"] = tensor_clocks(op, card) / 4
    if op.name == "HGMMA":  # reads B from shared memory, and A too unless that is in registers
        a_in_registers = re.search(r"R\d+, R\d+, gdesc", op.text)
        clocks["L1"] = int(op.text.split("x")[1]) / 16 + (0 if a_in_registers else 4)
    return clocks


def _words(op: Instruction) -> int:
    return 4 if ".128" in op.text else 2 if ".64" in op.text else 1


def _footprint(accesses: list[Access], scale: float) -> float:
    """Bytes that a launch touches: no more than its sectors, nor than the addresses' span."""
    spans: list[tuple[int, int, int]] = []
    for low, high, sectors in sorted((a.lowest, a.highest, a.sectors_past_l1) for a in accesses):
        if spans and low <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(high, spans[-1][1]), sectors + spans[-1][2]
        else:
            spans.append((low, high, sectors))
    return sum(min(high - low, 32 * sectors * scale) for low, high, sectors in spans)


def _resident_blocks(registers: int, warps: int, shared_bytes: int, card: Card) -> int:
    by_registers = 65536 // (math.ceil(registers / 8) * 8 * 32) // 4 * 4 // warps
    by_shared_memory = card.shared_bytes // (shared_bytes + 1024)
    return max(1, min(by_registers, by_shared_memory, card.warps // warps, 32))
