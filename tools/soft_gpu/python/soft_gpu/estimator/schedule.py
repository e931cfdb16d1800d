"""Steps one warp through ptxas's schedule, as if it never had to share a pipe."""

import re

from soft_gpu.estimator.assembly import Block, Instruction, Loop
from soft_gpu.estimator.cards import Card

LATENCY = {
    "LDS": 30,
    "LDSM": 33,
    "SHFL": 26,
    "MUFU": 20,
    "LDL": 200,
    "LDC": 30,
    "S2R": 25,
    "S2UR": 25,
}
SCOREBOARDS = 6


def tensor_clocks(op: Instruction, card: Card) -> float:
    """What the instruction takes of its quarter of the tensor cores."""
    if op.name == "HGMMA":
        return int(op.text.split("x")[1]) * 2048 / card.tensor_rate
    full = ".16816" in op.text or ("TF32" in op.text and ".1688" in op.text)
    efficiency = 0.62 if card.arch == 90 else 1  # Hopper needs wgmma for its full rate
    return (4096 if full else 2048) / (card.tensor_rate / 4) / efficiency


def block_clocks(
    blocks: list[Block], runs: list[float], loops: list[Loop], card: Card, memory_latency: float
) -> list[float]:
    """The clocks of each basic block. Loops are repeated until they are in their steady state."""
    order = []
    for index in range(len(blocks)):
        body = [i for first, last in loops if last == index for i in range(first, last + 1)]
        order += [index, *body * 3]
    latencies = LATENCY | {"LDG": memory_latency, "ATOMG": memory_latency}
    now, tensor_done, ready, copies_done = 0.0, 0.0, [0.0] * SCOREBOARDS, []
    clocks = [0.0] * len(blocks)
    for index in filter(runs.__getitem__, order):
        start = now
        for op in blocks[index].instructions:
            now = max([now, *(ready[i] for i in range(SCOREBOARDS) if op.control >> 11 + i & 1)])
            if op.name == "LDGDEPBAR":  # commits a group of asynchronous copies
                copies_done.append(now + memory_latency)
            elif op.name == "DEPBAR":  # waits for all but the newest groups
                pending = int(re.search(r"0x(\w+)", op.text)[1], 16)
                now = max([now, *copies_done[: len(copies_done) - pending][-1:]])
            elif op.name == "HGMMA":
                tensor_done = max(now, tensor_done) + tensor_clocks(op, card)
            elif "WARPGROUP.DEPBAR" in op.text and "0x0" in op.text:
                now = max(now, tensor_done + 60)
            elif op.name == "BAR":
                now += 25
            if (writes := op.control >> 5 & 7) < SCOREBOARDS and op.name != "LDGDEPBAR":
                ready[writes] = max(ready[writes], now + latencies.get(op.name, 18))
            if (reads := op.control >> 8 & 7) < SCOREBOARDS:
                ready[reads] = max(ready[reads], now + 10)
            now += max(op.control & 15, 1)
        clocks[index] = now - start
    return clocks
