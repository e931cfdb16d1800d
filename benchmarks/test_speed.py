"""Every operator, module and model beside its rivals."""

import functools
import gc

import pytest
import torch

from benchmarks import machine
from benchmarks.case import DEVICE, GPU, OURS, PLAIN
from benchmarks.cases import headline_settings, small_settings, standard_settings, swept_settings
from benchmarks.entry import Entry, switches
from benchmarks.results import Measurement, Result
from benchmarks.truth import checked_error, truth
from stereo_accel.cli.demo.measuring import measure

ROUNDS, ROUND_SECONDS, MOST_ITERATIONS = 5, 0.05 if GPU else 0.02, 200


def pytest_generate_tests(metafunc):
    config, runs = metafunc.config, []
    count, compiling = config.getoption("sweep"), config.getoption("compile_only")
    settings = headline_settings() if config.getoption("headline") else standard_settings()
    settings = small_settings() if config.getoption("small") else settings
    for setting in swept_settings(count) if count else settings:
        graphs = [False, True] if GPU and not compiling else [False]
        contestants = [OURS, *setting.case.stock] if GPU else [OURS]
        ways = [(contestant, graph) for contestant in contestants for graph in graphs]
        for contestant, graph in ways + [(PLAIN, False)] * (not compiling):
            case = setting.case
            if graph and (case.ours_syncs if contestant == OURS else case.stock_syncs):
                continue
            name = f"{setting}-{contestant}{'-graph' * graph}"
            runs.append(pytest.param(setting, contestant, graph, id=name))
    metafunc.parametrize(("setting", "contestant", "graph"), runs)


def release():
    prepared.cache_clear()
    if GPU:
        torch.compiler.reset()  # every shape compiles anew, which would soon reach dynamo's limit
        gc.collect()
        torch.cuda.empty_cache()


@functools.cache
def prepared(setting, contestant):
    """Checked and warmed up once, for the runs with and without a graph. Only one is kept."""
    release()
    entry = Entry(setting, contestant)
    entry.prove()
    error = checked_error(entry, setting, contestant)
    if GPU or entry.whole_step:
        entry()  # the optimiser's state is no part of a step's memory

    def call():
        entry()
        return torch.empty(0)

    return entry, error, measure(call, DEVICE)


def repeats(call, rough_seconds):
    """How many rounds, and how many calls in each."""
    if rough_seconds > 0.15:
        return 3 if rough_seconds < 5 else 1, 1
    start = machine.clock()
    call()
    return ROUNDS, min(int(ROUND_SECONDS / (machine.clock() - start)) + 1, MOST_ITERATIONS)


def blank_result(setting, small):
    if small:  # measuring the machine's limits would take longer than everything else
        return Result.of(setting, 0.0)
    work = truth(setting)
    floor = max(
        work.flops / machine.flops_per_second(setting.dtype),
        work.least_bytes / machine.bytes_per_second(),
    )
    return Result.of(setting, 1e3 * floor)


# On a GPU a fallback would time plain PyTorch under our name, so it raises.
@pytest.mark.filterwarnings("error::stereo_accel.kernels.runtime.backend.FallbackWarning")
@pytest.mark.benchmark(timer=machine.clock)
def test_speed(benchmark, record, pytestconfig, setting, contestant, graph):
    if pytestconfig.getoption("resume") and str(setting) in record.finished:
        pytest.skip("already in the results file")
    small = pytestconfig.getoption("small")
    try:
        if pytestconfig.getoption("compile_only"):
            release()
            with switches(contestant):
                entry = Entry(setting, contestant)
                entry.prove()
                benchmark.pedantic(entry)
            return
        with switches(OURS):
            result = blank_result(setting, small)
        with switches(contestant):
            entry, error, first = prepared(setting, contestant)
            call = machine.captured(entry) if graph else entry
            rounds, iterations = (1, 1) if small else repeats(call, first.seconds)
            benchmark.group = str(setting)
            benchmark.pedantic(call, rounds=rounds, iterations=iterations)
            host = 1e3 * machine.host_seconds(entry) if GPU and not (graph or small) else None
        if not benchmark.disabled:
            milliseconds, peak = 1e3 * benchmark.stats["median"], first.peak_bytes / 2**20
            benchmark.extra_info.update(peak_mib=peak, error=error, floor_ms=result.floor_ms)
            measured = Measurement(contestant, graph, milliseconds, peak, error, host)
            record.add(str(setting), result, measured)
    except torch.OutOfMemoryError:
        pytest.skip("does not fit this GPU")
    finally:
        if contestant == PLAIN:  # the last to run
            record.finish(str(setting))
