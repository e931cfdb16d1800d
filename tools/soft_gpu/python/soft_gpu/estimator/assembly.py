"""A kernel's machine code, and how often each of its basic blocks runs."""

import functools
import os
import re
import statistics
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

# Machine instructions that ptxas neither merges nor splits, and the PTX that each comes from.
ANCHORS = {
    "LDG": "ld.global",
    "STG": "st.global",
    "LDGSTS": "cp.async.c",
    "LDSM": "ldmatrix",
    "BAR": "bar.sync",
    "HGMMA": "wgmma.mma",
    "SHFL": "shfl",
}
# A note of the PTX line, a label, or an instruction and the high half of its encoding.
LISTING = re.compile(
    r'nv_debug_ptx_txt[^"]*", line (\d+)|^(\.L_x_\d+|\$\S+):'
    r"|/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([^;]+);.*\n\s+/\* 0x([0-9a-f]{16})",
    re.M,
)

Loop = tuple[int, int]  # its first and last basic block


class Instruction(NamedTuple):
    name: str
    text: str
    ptx_line: int
    control: int  # the stall count, and the scoreboards that it sets and waits for


class Block(NamedTuple):
    label: str
    instructions: list[Instruction]


@functools.cache
def assemble(module: str, kernel: str, arch: int) -> tuple[list[Block], int, int]:
    """The basic blocks, a thread's registers, and the bytes that it spills."""
    listing, blocks, line = _disassemble(module, kernel, arch), [Block("", [])], 0
    for ptx_line, label, text, encoding in LISTING.findall(listing):
        if ptx_line:
            line = int(ptx_line)
        elif label:
            blocks.append(Block(label, []))
        else:
            name = re.split(r"[. ]", text)[0]
            blocks[-1].instructions.append(Instruction(name, text, line, int(encoding, 16) >> 41))
            if name in ("BRA", "EXIT", "RET"):
                blocks.append(Block("", []))
    registers = int(re.search(r"Used (\d+) registers", listing)[1])
    spilled = int(re.search(r"(\d+) bytes spill stores", listing)[1])
    blocks = [block for block in blocks if any(each.name != "NOP" for each in block.instructions)]
    return blocks, registers, spilled


def _disassemble(module: str, kernel: str, arch: int) -> str:
    listing = Path(f"{module}.{kernel[-100:]}.{arch}.sass")
    if not listing.exists():
        run = functools.partial(subprocess.run, capture_output=True, text=True, check=True)
        cubin, ptxas = Path(f"{listing}.cubin"), Path(os.environ["SOFT_GPU_REAL_PTXAS"])
        target = f"sm_{arch}" + "a" * ("sm_90a" in Path(module).read_text())
        assembler = "ptxas" if kernel.startswith("_Z") else ptxas  # nvcc's PTX may be newer
        options = ["-lineinfo", "-v", "-e", kernel, f"--gpu-name={target}"]
        log = run([assembler, *options, module, "-o", cubin]).stderr
        code = run([ptxas.with_name("nvdisasm"), "-c", "-gp", "-hex", cubin]).stdout
        listing.write_text(log + code)
        cubin.unlink()
    return listing.read_text()


@functools.cache
def read_ptx(module: str) -> tuple[list[str], list[str]]:
    """Each line's text, and the source line that it came from."""
    lines = ["", *Path(module).read_text().splitlines()]
    files = dict(re.findall(r'\.file\s+(\d+) "([^"]+)"', "\n".join(lines)))
    sources, source = [], ""
    for line in lines:
        if found := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            source = f"{'/'.join(files.get(found[1], '').split('/')[-2:])}:{found[2]}"
        sources.append(source)
    return lines, sources


def find_loops(blocks: list[Block]) -> list[Loop]:
    labels = {block.label: index for index, block in enumerate(blocks)}
    branches = (re.search(r"BRA.*\((\.L_x_\d+)\)", block.instructions[-1].text) for block in blocks)
    jumps = [(labels[found[1]], index) for index, found in enumerate(branches) if found]
    return [(target, source) for target, source in jumps if target <= source]


def block_runs(
    blocks: list[Block], loops: list[Loop], runs: dict[int, int], ptx: list[str]
) -> list[float]:
    """From the runs of each PTX line. Where ptxas has copied a line, the copies share its runs."""
    anchors = [
        [op.ptx_line for op in block.instructions if ANCHORS.get(op.name, "?") in ptx[op.ptx_line]]
        for block in blocks
    ]
    copies = Counter(line for lines in anchors for line in lines)
    subroutines = next((i for i, b in enumerate(blocks) if b.label.startswith("$")), len(blocks))
    once, result = max(runs[min(runs)], 1), []
    for index, (block, lines) in enumerate(zip(blocks, anchors, strict=True)):
        counts = [runs.get(line, 0) / copies[line] for line in lines]
        count = statistics.median_low(
            counts or [runs.get(op.ptx_line, 0) for op in block.instructions]
        )
        # Code that ptxas moved out of a loop still names the loop's lines, but runs only once.
        repeats = index >= subroutines or any(first <= index <= last for first, last in loops)
        result.append(count if repeats else min(count, once))
    return result
