"""Choosing among candidates, with real launches and times that the tests set."""

import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from stereo_accel.kernels.runtime import trials, tuning, tuning_cache
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel
from tests.support.parity import DEVICE

GPU = torch.device("cuda", 0)


@triton_kernel(
    programs=lambda count, BLOCK: cdiv(count, BLOCK),
    candidates=lambda faults: [{"BLOCK": 16 << i, "FAULT": f} for i, f in enumerate(faults)],
    writes=("doubled", "tile"),
    updates=("total",),
    skipped_by="gain",
)
def accumulate(
    x: tl.tensor,
    total: tl.tensor,
    doubled: tl.tensor,
    tile: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
    FAULT: tl.constexpr,
    gain: "tl.tensor | None" = None,
):
    tl.static_assert(FAULT != "unfit")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count)
    tl.store(total + at, tl.load(total + at, at < count) + values, at < count)
    tl.store(doubled + at, values * (2 + (FAULT == "wrong")), at < count - (FAULT == "short"))
    tl.store(tile, BLOCK, tl.program_id(0) == 0)


class Bench:
    """Times each run as the next of `times`: by default, each is faster than the last."""

    def __init__(self):
        self.timed, self.times = 0, None

    def __call__(self, runs):
        return {label: self.time(run) for label, run in runs.items()}

    def time(self, run):
        run(), run()
        self.timed += 1
        return [self.times.pop(0) if self.times else 0.5**self.timed] * trials.ROUNDS

    def launch(self, faults=("", "", ""), count=40, **options):
        """The tile that ran, whose results have been checked."""
        x = torch.arange(1.0, count + 1, device=DEVICE)
        total, doubled, tile = torch.ones_like(x), 2 * x, x.new_zeros(1, dtype=torch.int32)
        accumulate(
            x=x, total=total, doubled=doubled, tile=tile, count=count, faults=faults, **options
        )
        assert torch.equal(total, x + 1)
        assert torch.equal(doubled, 2 * x)
        assert total._version == 0
        return tile.item()


@pytest.fixture
def tuning_on(monkeypatch, tmp_path):
    monkeypatch.setenv("STEREO_ACCEL_TUNE", "1")
    monkeypatch.setenv("STEREO_ACCEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "SMALL_INPUT", 30)
    monkeypatch.setattr(tuning, "BUDGET", {"tiles": 1e3, "contests": 1e3})
    tuning.clear_caches()
    yield
    tuning.clear_caches()


@pytest.fixture
def bench(tuning_on, monkeypatch):
    monkeypatch.setattr(trials, "time_in_turns", Bench())
    return trials.time_in_turns


@pytest.mark.gpu
def test_the_fastest_wins_once_for_every_size_and_process(bench):
    bench.times = [3, 1, 2]
    assert bench.launch() == 32
    assert bench.launch(count=100) == 32
    tuning.clear_caches()
    assert bench.launch() == 32
    assert bench.timed == 3


@pytest.mark.gpu
def test_a_trial_keeps_its_backward_pass_on_the_thread_that_holds_the_lock(bench):
    seen = []
    doubling(kernel=lambda x: seen.append(torch.autograd.is_multithreading_enabled()) or 2 * x)(
        torch.ones(40)
    )
    assert seen and not any(seen)


@pytest.mark.parametrize(
    ("times", "winner"),
    [([0.99] * 10, "default"), ([0.5] * 7 + [1.1] * 3, "default"), ([0.9] * 8 + [5] * 2, "other")],
)
def test_only_a_clear_and_repeated_win_replaces_the_default(times, winner):
    assert trials.winner({"default": [1] * 10, "other": times}, "default") == winner


@pytest.mark.gpu
def test_the_card_is_warmed_up_and_the_order_alternates(tuning_on, monkeypatch):
    monkeypatch.setattr(trials, "FLUSHED_BYTES", 64)
    order = []
    times = trials.time_in_turns({label: partial(order.append, label) for label in "ab"})
    assert "".join(order).endswith("ab" + "abba" * 5)
    assert [len(each) for each in times.values()] == [10, 10]
    assert Bench().launch() in (16, 32, 64)
    (record,) = tuning_cache.load_all(card_of(GPU))
    assert all(milliseconds > 0 for milliseconds in record.results.values())


@pytest.mark.parametrize("fault", ["wrong", "short", "unfit"])
@pytest.mark.gpu
def test_a_faulty_candidate_cannot_win(bench, fault):
    assert bench.launch(("", "", fault)) == 32
    (record,) = tuning_cache.load_all(card_of(GPU))
    assert isinstance(record.results[f"BLOCK=64 FAULT={fault}"], str)


@pytest.mark.gpu
def test_small_inputs_are_not_timed(bench):
    assert [bench.launch(count=n) for n in (9, 20, 40, 9, 99)] == [16, 16, 64, 64, 64]
    assert bench.timed == 3


@pytest.mark.gpu
def test_a_skipped_launch_is_not_timed(bench):
    gain = torch.zeros(1, device=DEVICE)
    assert [bench.launch(gain=gain), bench.launch(gain=gain + 1)] == [16, 64]


@pytest.mark.gpu
def test_a_change_to_the_kernels_source_is_timed_again(bench, monkeypatch, tmp_path):
    for index, source in enumerate(["one", "one", "two"]):
        (folder := tmp_path / str(index)).mkdir()
        (folder / "kernels.py").write_text(source)
        monkeypatch.setattr(tuning_cache, "KERNELS", folder)
        tuning.clear_caches()
        bench.launch()
    assert bench.timed == 6


@pytest.mark.parametrize("content", ["", '{"winner": 1}', "[]", "\0\xff"])
@pytest.mark.gpu
def test_a_damaged_record_is_timed_again(bench, content):
    bench.launch()
    next(tuning_cache.folder(card_of(GPU)).iterdir()).write_text(content)
    tuning.clear_caches()
    assert (bench.launch(), bench.timed) == (64, 6)


@pytest.mark.gpu
def test_a_cache_that_cannot_be_written_costs_only_time(bench, monkeypatch):
    monkeypatch.setenv("STEREO_ACCEL_CACHE", __file__)
    assert bench.launch() == 64


@pytest.mark.gpu
def test_writers_at_the_same_time_never_leave_half_a_record(bench):
    def write(winner):
        for _ in range(30):
            tuning_cache.save(card_of(GPU), tuning_cache.Record("key", winner * 5000, {}))
            seen.append(tuning_cache.load(card_of(GPU), "key").winner[0])

    seen, threads = [], [threading.Thread(target=write, args=(winner,)) for winner in "abc"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(seen) == 90
    assert len(list(tuning_cache.folder(card_of(GPU)).iterdir())) == 1


@pytest.mark.gpu
def test_deterministic_mode_takes_the_default_whatever_was_found(bench, request):
    assert bench.launch() == 64
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert (bench.launch(), bench.launch(("", "")), bench.timed) == (16, 16, 3)


@pytest.mark.gpu
def test_it_can_be_turned_off(bench, monkeypatch):
    monkeypatch.setenv("STEREO_ACCEL_TUNE", "0")
    assert (bench.launch(), bench.timed) == (16, 0)


@pytest.mark.gpu
def test_nothing_is_timed_while_operators_are_watched(bench):
    with FlopCounterMode(display=False):
        assert (bench.launch(), bench.timed) == (16, 0)
    assert bench.launch() == 64


@pytest.mark.gpu
def test_nothing_is_timed_during_a_capture(bench):
    x, tile = torch.ones(40, device=DEVICE), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    with tuning.forced():
        bench.launch()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        accumulate(x=x, total=x + 1, doubled=x + 1, tile=tile, count=40, faults=("", "", ""))
    assert bench.timed == 0


@pytest.mark.gpu
def test_what_the_time_limit_skipped_is_tuned_by_the_next_process(bench, monkeypatch):
    def trial():
        clock[0] += 7
        return {"default": [2.0] * 10, "other": [1.0] * 10}

    def process():
        tuning.clear_caches()
        start, labels = clock[0], ["default", "other"]
        choices = [tuning.choose("tiles", f"{i}", labels, GPU, trial) for i in range(11)]
        return clock[0] - start, [choice.label for choice in choices].count("other")

    clock = [0]
    monkeypatch.setattr(tuning.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(tuning, "BUDGET", {"tiles": 20, "contests": 10})
    assert [process(), process()] == [(21, 3), (21, 6)]
    bench.times = [1, 2]
    assert doubling()(torch.ones(40)) == "library"  # contests have time of their own
    monkeypatch.setenv("STEREO_ACCEL_TUNE", "all")
    assert process() == (35, 11)


@pytest.mark.parametrize(
    ("times", "factor", "winner"),
    [([2, 1], 2, "kernel"), ([1, 2], 2, "library"), ([9], 3, "library")],
)
@pytest.mark.gpu
def test_a_kernel_beats_a_library_only_if_faster_and_right(bench, times, factor, winner):
    contest = tuning.Contest(
        "double",
        kernel=lambda x: (factor * x, "kernel"),
        library=lambda x: (x + x, "library"),
        key=lambda x: x.dtype,
    )
    bench.times, x = list(times), torch.ones(40, device=DEVICE)
    assert [contest(x=x)[1] for _ in range(2)] == [winner] * 2
    assert bench.timed == len(times)
    with sa.backend("kernel"):
        assert contest(x=x)[1] == "kernel"


def doubling(kernel=lambda x: 2 * x, library=lambda x: x + x, **options):
    """A contest that gives its winner's name."""
    contest = tuning.Contest(
        "double", kernel=kernel, library=library, key=lambda x: x.dtype, **options
    )
    return lambda x: "library" if contest.library_wins({"x": x.to(DEVICE)}) else "kernel"


@pytest.mark.gpu
def test_a_contest_is_held_again_once_cudnn_may_tune_itself(bench, monkeypatch):
    bench.times, winner = [2, 1, 1, 2], doubling()
    assert winner(torch.ones(40)) == "kernel"
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert winner(torch.ones(40)) == "library"


@pytest.mark.gpu
def test_a_library_that_compiles_for_each_shape_gets_only_the_first_few(bench):
    bench.times, winner = [1, 2], doubling(library_compiles_per_shape=True)
    winners = [winner(torch.ones(n)) for n in (9, 40, 41, 42, 43, 44, 40, 44)]
    assert winners == ["kernel", *["library"] * 4, "kernel", "library", "kernel"]


@pytest.mark.gpu
def test_sdpa_is_timed_once_for_similar_widths_and_gets_only_the_first_few(bench, monkeypatch):
    def slower_kernel(runs):
        timed.append(list(runs))
        return {label: [1.0 + (label == "kernel")] * trials.ROUNDS for label in runs}

    def counted(query, *others, **options):
        widths.add(query.shape[2])
        return attend(query, *others, **options)

    timed, widths, attend = [], set(), F.scaled_dot_product_attention
    monkeypatch.setattr(trials, "time_in_turns", slower_kernel)
    monkeypatch.setattr(F, "scaled_dot_product_attention", counted)
    for width in range(16, 24):
        sa.ops.epipolar_attention(*torch.randn(3, 1, 16, 1, width, device=GPU).half())
    assert timed.count(["library", "kernel"]) == 1
    assert widths == {16, 17, 18, 19}


@triton_kernel(programs=lambda: 1, candidates=[{"BLOCK": 16}, {"BLOCK": 32}], writes=("outputs",))
def fill(outputs: tl.tuple, BLOCK: tl.constexpr):
    tl.store(outputs[0] + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < 8)


@pytest.mark.gpu
def test_a_large_tensor_in_a_tuple_starts_a_trial(bench):
    for count, timed in (8, 0), (40, 2):
        fill(outputs=(torch.zeros(count, device=GPU),))
        assert bench.timed == timed


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
@pytest.mark.gpu
def test_zeros_and_overflows_decide_no_contest(bench, value):
    """As in the first steps under a `GradScaler`."""
    x = torch.ones(40).index_fill(0, torch.arange(40 if value == 0 else 1), value)
    assert doubling(kernel=lambda x: 3 * x)(x) == "kernel"
    assert (tuning_cache.load_all(card_of(GPU)), bench.timed) == ([], 0)


@pytest.mark.gpu
def test_a_wrong_tile_cannot_win_on_zeros(bench, monkeypatch):
    def launch_on_zeros():
        x, tile = torch.zeros(40, device=DEVICE), torch.zeros(1, dtype=torch.int32, device=DEVICE)
        accumulate(x=x, total=x + 0, doubled=x + 0, tile=tile, count=40, faults=faults)
        return tile.item()

    faults = "", "", "wrong"
    assert (launch_on_zeros(), bench.launch(faults)) == (16, 32)
    monkeypatch.setattr(tuning, "MAX_INCONCLUSIVE", 2)
    faults, before = ("", "wrong"), tuning.trial_count()
    assert [launch_on_zeros() for _ in range(4)] == [16] * 4
    assert tuning.trial_count() == before + 2


@pytest.mark.gpu
def test_a_call_that_fails_leaves_no_record(bench):
    assert doubling(torch.linalg.inv, torch.linalg.inv)(torch.ones(40)) == "kernel"
    assert not tuning_cache.load_all(card_of(GPU))


@pytest.mark.gpu
def test_no_thread_times_anything_during_a_pause(bench):
    tiles = []
    with tuning.paused():
        thread = threading.Thread(target=lambda: tiles.append(bench.launch()))
        thread.start(), thread.join()
    assert (tiles, bench.timed, bench.launch()) == ([16], 0, 64)


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.gpu
def test_a_kernel_that_a_full_card_could_not_load_is_loaded_later(failures, monkeypatch):
    def load(*arguments):
        if next(attempts) < failures:
            raise RuntimeError("Triton Error [CUDA]: out of memory")
        return real(*arguments)

    utils, attempts = triton.runtime.driver.active.utils, iter(range(9))
    real, faults = utils.load_binary, (f"not loaded before {failures}",)
    monkeypatch.setattr(utils, "load_binary", load)
    if failures > 1:  # after one, it frees PyTorch's cached memory and tries again
        with pytest.raises(torch.OutOfMemoryError):
            Bench().launch(faults)
    assert Bench().launch(faults) == 16


@pytest.mark.gpu
def test_a_default_that_does_not_compile_gives_way_without_tuning():
    assert Bench().launch(("unfit", "")) == 32


def test_one_wrong_element_among_many_is_a_disagreement():
    expected = torch.randn(100_000)
    assert trials.agree([expected.bfloat16().float()], [expected])
    assert not trials.agree([expected.index_fill(0, expected.argmax(), 0)], [expected])


def test_a_misspelt_argument_is_named(bench):
    with pytest.raises(TypeError, match="gian"):
        bench.launch(gian=None)


@pytest.mark.parametrize("sdpa", [False, True])
@pytest.mark.gpu
def test_rows_go_to_sdpa_where_it_is_faster_even_under_checkpointing(bench, monkeypatch, sdpa):
    def times(runs):
        return {label: [1 if (label == "library") == sdpa else 2] * 10 for label in runs}

    monkeypatch.setattr(trials, "time_in_turns", times)
    monkeypatch.setitem(tuning.BUDGET, "tiles", 0)
    q, k = (torch.randn(1, 8, 2, 9, device=DEVICE, requires_grad=True) for _ in range(2))
    attend = sa.ops.stereo_attention
    out = checkpoint(attend, q, k, q, k, use_reentrant=False)[0]
    actual = torch.autograd.grad(out.square().sum(), q)
    with sa.backend("reference"):
        expected = torch.autograd.grad(attend(q, k, q, k)[0].square().sum(), q)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    (record,) = tuning_cache.load_all(card_of(GPU))
    assert record.winner == ("library" if sdpa else "kernel")
