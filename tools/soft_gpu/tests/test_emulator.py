"""The soft GPU computes what PyTorch's CPU kernels do, and notices planted faults.

tools/soft_gpu/run pytest tools/soft_gpu/tests
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def product(
    a,
    b,
    c,
    N: tl.constexpr,
    K: tl.constexpr,
    A_BY_COLUMNS: tl.constexpr,
    B_BY_COLUMNS: tl.constexpr,
):
    m, n, k = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros((64, N), tl.float32)
    for start in range(0, 256, K):
        at = start + k
        left = (
            tl.load(a + m[:, None] + at[None, :] * 128)
            if A_BY_COLUMNS
            else tl.load(a + m[:, None] * 256 + at[None, :])
        )
        right = (
            tl.load(b + at[:, None] + n[None, :] * 256)
            if B_BY_COLUMNS
            else tl.load(b + at[:, None] * N + n[None, :])
        )
        total = tl.dot(left, right, total)
    tl.store(c + m[:, None] * N + n[None, :], total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "n, k, a_turned, b_turned", [(64, 32, 0, 0), (128, 64, 1, 1), (16, 16, 1, 0), (32, 64, 0, 1)]
)
def test_tensor_cores(dtype, n, k, a_turned, b_turned):
    a, b = (
        torch.randint(-8, 9, shape).to(dtype) for shape in ((128, 256), (256, n))
    )  # exact in every format
    c = torch.empty(128, n, device="cuda")
    stored = [
        (x.T if turned else x).contiguous().cuda() for x, turned in ((a, a_turned), (b, b_turned))
    ]
    product[(2,)](*stored, c, n, k, a_turned, b_turned, num_stages=2)
    assert torch.equal(c.cpu(), a.float() @ b.float())


@triton.jit
def mathematics(x, out):
    i = tl.arange(0, 256)
    v, whole = tl.load(x + i), (i - 100) * 12345
    results = (
        tl.exp(v),
        tl.log(v * v + 1),
        tl.rsqrt(v * v + 1),
        tl.floor(v),
        libdevice.erf(v),
        libdevice.tanh(v),
        tl.cumsum(v, 0),
        v - tl.max(v, 0),
        (whole // (i + 1)).to(tl.float32),
        v.to(tl.bfloat16).to(tl.float32),
        tl.sort(v),
    )
    for row in tl.static_range(11):
        tl.store(out + row * 256 + i, results[row])


def test_arithmetic():
    v, i, out = 3 * torch.randn(256), torch.arange(256), torch.empty(11, 256, device="cuda")
    mathematics[(1,)](v.cuda(), out)
    quotients = ((i - 100) * 12345).div(i + 1, rounding_mode="trunc").float()
    expected = (
        v.exp(),
        (v * v + 1).log(),
        (v * v + 1).rsqrt(),
        v.floor(),
        v.erf(),
        v.tanh(),
        v.cumsum(0),
        v - v.max(),
        quotients,
        v.bfloat16().float(),
        v.sort()[0],
    )
    torch.testing.assert_close(out.cpu(), torch.stack(expected), rtol=1e-5, atol=2e-5)


@triton.jit
def in_ptx(x, y, CODE: tl.constexpr):
    i = tl.arange(0, 128)
    operands = [tl.load(x + i), tl.load(y + i)]
    tl.store(y + i, tl.inline_asm_elementwise(CODE, "=r,h,r", operands, tl.float32, True, 1))


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_blackwells_mixed_precision(name, dtype):
    x, y = torch.randint(-9, 10, (128,)).to(dtype), torch.randint(10**5, (128,)).float()
    for code, expected in (
        (f"add.rn.f32.{name} $0, $1, $2;", x + y),
        (f"sub.rn.f32.{name} $0, $1, $2;", x - y),
        (f"fma.rn.f32.{name} $0, $1, $1, $2;", x * x + y),
    ):
        in_ptx[(1,)](x.cuda(), result := y.cuda(), code)
        assert torch.equal(result.cpu(), expected), code


@triton.jit
def double(x, out, shift, CLAIMS_ALIGNMENT: tl.constexpr = False):
    i = tl.arange(0, 512)
    tl.store(
        out + i, 2 * tl.load(x + (tl.multiple_of(i + shift, 4) if CLAIMS_ALIGNMENT else i + shift))
    )


def test_a_false_claim_of_alignment_faults():
    x = torch.ones(1024, device="cuda")
    with pytest.raises(RuntimeError, match="misaligned"):
        double[(1,)](x, x, 3, True)


def test_one_element_past_the_end_faults_under_memcheck():
    script = "import torch, test_emulator; x = torch.ones(512, device='cuda'); "
    script += "test_emulator.double[(1,)](x, x, {})"
    for shift in (0, 1):
        done = subprocess.run(
            [sys.executable, "-c", script.format(shift)],
            capture_output=True,
            text=True,
            cwd=Path(__file__).parent,
            env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )
        assert ("outside any allocation" in done.stderr) == (done.returncode != 0) == bool(shift), (
            done.stderr
        )


@triton.jit
def racing(x, out):
    i = tl.arange(0, 128)
    tl.store(x + i, 1.0)
    tl.store(out + i, tl.load(x + 127 - i))  # another warp's element, with no barrier


def test_a_missing_barrier_gives_changing_results():
    results = torch.empty(2, 128, device="cuda")
    for out in results:
        racing[(1,)](torch.zeros(128, device="cuda"), out)
    assert not torch.equal(*results)


def test_a_graph_runs_at_replay_and_not_at_capture():
    x, out, graph = (
        torch.ones(512, device="cuda"),
        torch.zeros(512, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    double[(1,)](x, torch.empty_like(x), 0)
    with torch.cuda.graph(graph):
        double[(1,)](x + 1, out, 0)
        total = out.sum()
    assert not out.any()
    x.fill_(4)
    graph.replay()
    assert total.item() == 5120


def test_a_graph_draws_what_eager_calls_draw_from_the_same_seed():
    def draw():
        return torch.stack([torch.rand(8, device="cuda") for _ in range(2)])

    torch.manual_seed(3)
    expected, graph = [draw(), draw()], torch.cuda.CUDAGraph()
    assert torch.stack(expected).unique().numel() == 32
    with torch.cuda.graph(graph):
        out = draw()
    torch.manual_seed(3)
    for values in expected:
        graph.replay()
        assert torch.equal(out, values)


def test_inductor_can_time_a_product_that_it_might_pad():
    a, b = torch.randn(2, 1, 2, device="cuda"), torch.randn(2, 2, 8, device="cuda")
    torch.testing.assert_close(torch.compile(torch.bmm)(a, b), a @ b)


def test_the_gradient_of_a_strided_pointwise_filter_on_an_image():
    x = torch.randn(2, 3, 64, 128, device="cuda").bfloat16()
    weight = torch.randn(32, 1, 1, 3, device="cuda").bfloat16().permute(0, 3, 1, 2).requires_grad_()
    expected = x[..., ::2, ::2].sum((0, 2, 3)).expand(32, 3)
    for _ in range(50):  # a damaged heap takes a while to show
        (gradient,) = torch.autograd.grad(torch.conv2d(x, weight, stride=2).sum(), weight)
        torch.testing.assert_close(gradient.flatten(1), expected, atol=0.2, rtol=0.02)


def test_pytorch_refuses_what_it_refuses_on_a_card():
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
