"""Defines and launches Triton kernels. Only kernel modules import this, as it needs Triton."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime import backend, private, trials, tuning
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.registration import shape_inference
from stereo_accel.kernels.runtime.tuning import Arguments, by_name

Tile = dict[str, Any]

OPTIONS = ("num_warps", "num_stages", "maxnreg")
# Whether launches on a GPU call their compiled kernel directly, and so bypass `launch`.
DIRECT = not backend.interpreting()
# The versions whose internal launcher we know. Others take the public one, which is slower.
KNOWN_LAUNCHER = triton.__version__.startswith(("3.6.", "3.7.", "3.8."))


class Unaligned:
    """Annotates a pointer whose alignment depends on the image size, and so must not be used.

    Quote it: Triton evaluates a kernel's annotations, and takes only its own names unquoted.
    """


class _Candidate(NamedTuple):
    """A call as it would be launched with one tile."""

    tile: Tile  # with the GPU's `multiprocessors` and `arch`
    programs: int
    arguments: Arguments  # as Triton takes them: the kernel's own, and then its options


class _Plan(NamedTuple):
    """What is fixed about the launches that share their constants, dtypes and alignments."""

    tile: Tile
    launcher: Callable[..., None]  # takes the grid, the stream, `handles` and the arguments
    handles: tuple
    untuned: bool  # only small inputs have come so far


class TritonKernel:
    """A Triton kernel that is launched by keyword, and tuned on its GPU.

    Arguments annotated `int` or `tl.int64` are never specialised on, so a new image size compiles
    nothing. A factor that the compiler needs for vector loads has to be a `tl.constexpr`.

    `programs`, `candidates` and `derived` take, by name, any of a launch's keywords (even those
    that the kernel itself does not take) and the GPU's `arch` and `multiprocessors`.

    Args:
        programs: Gives the grid's size, from the arguments and the tile. The grid has one
            dimension, as the other two stop at 65,535.
        candidates: Autotuning configs ("tiles"), the default first: constants and options such as
            `num_warps`. A function that lists them may look at constants and dtypes, but not sizes.
        derived: Gives further integer arguments that depend on both the tile and the size.
        writes: The tensors that the kernel fills.
        updates: Those that it reads and also writes.
        sums: Those that it fills with partial sums, to be added along the first axis.
        skipped_by: A one-element tensor. The kernel returns at once if that holds 0.
    """

    def __init__(
        self,
        function: Callable[..., None],
        programs: Callable[..., int],
        candidates: Sequence[Tile] | Callable[..., Sequence[Tile]] = ({},),
        derived: Callable[..., Arguments] | None = None,
        writes: Sequence[str] = (),
        updates: Sequence[str] = (),
        sums: Sequence[str] = (),
        skipped_by: str = "",
    ) -> None:
        parameters = inspect.signature(function).parameters
        kinds = {name: _kind(parameter) for name, parameter in parameters.items()}

        def named(*wanted: str) -> list[str]:
            return [name for name, kind in kinds.items() if kind in wanted]

        self.name = function.__name__
        self.full_name = f"{function.__module__.removeprefix('stereo_accel.kernels.')}.{self.name}"
        self.unspecialised = named("size", "unaligned")
        self.jit = triton.jit(function, do_not_specialize=self.unspecialised)
        self.writes, self.updates, self.sums = writes, updates, sums
        self._skipped_by = skipped_by
        self._pointers, self._tuples = named("pointer", "unaligned"), named("tuple")
        self._tensors = self._pointers + self._tuples
        self._sized = [name for name in self._tensors if name not in sums]  # as large as the input
        self._masks = [(name, 15 * (kinds[name] == "pointer")) for name in self._pointers]
        if unknown := {*writes, *updates, *sums} - {*self._tensors}:
            raise TypeError(f"{self.full_name} has no tensor named {sorted(unknown)}")

        listed = candidates if callable(candidates) else lambda: candidates
        self._candidates, self._programs = by_name(listed), by_name(programs)
        self._derived = derived and by_name(derived)
        on_the_host = set(inspect.signature(listed).parameters) - {*kinds, "arch"}
        self._constants = [*named("constant"), *sorted(on_the_host), *OPTIONS]
        self._names, self._in_order = list(parameters), itemgetter(*parameters)
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}
        callbacks = [each for each in (programs, listed, derived) if each is not None]
        self._known = {*kinds, *OPTIONS}.union(
            *(inspect.signature(c).parameters for c in callbacks)
        )
        self._plans = tuning.register_cache({})

    def __call__(self, **given: Any) -> None:
        arguments = self._defaults | given if self._defaults else given
        for name in self._pointers:
            if (first := arguments[name]) is not None:
                break
        else:
            first = _tensors_in(map(arguments.get, self._tuples))[0]
        if not (DIRECT and first.is_cuda and first.__class__.__name__ != "FakeTensor"):
            if shape_inference.active:
                return None
            candidates = list(self._list_candidates(arguments, first.device).values())
            fixed = tuning.fixed_choice()
            chosen = candidates[fixed.tile % len(candidates) if fixed else 0]
            return self.launch(*chosen[1:]) if chosen.programs > 0 else None
        if (device := first.get_device()) != private.current_device():
            with torch.cuda.device(device):
                return self._launch_directly(arguments, device)
        return self._launch_directly(arguments, device)

    def launch(self, programs: int, arguments: Arguments) -> None:
        """Triton's own launch. Tools that count or compile launches replace this method."""
        self.jit[(programs,)](**arguments)

    def _launch_directly(self, arguments: Arguments, device: int) -> None:
        """Triton spends most of a launch's time on finding the compiled kernel, so we keep it."""
        signature = [tuning.fixed_choice(), *map(arguments.get, self._constants)]
        addresses = {}
        for name, mask in self._masks:
            if (tensor := arguments[name]) is None:
                signature.append(None)
            else:
                addresses[name] = address = tensor.data_ptr()
                signature += tensor.dtype, tensor.get_device(), not address & mask
        for name in self._tuples:
            signature.append(_tuple_key(arguments[name]))
        plan = self._plans.get(key := tuple(signature))
        if plan is None or (plan.untuned and not self._is_small(arguments)):
            plan = self._plan(key, arguments, torch.device("cuda", device))
        if plan is None or (programs := self._complete(arguments, plan.tile)) <= 0:
            return
        if private.dispatch_modes() and (recorder := private.active_recorder()):
            recorder.add_launch(plan.launcher, programs, plan.handles + self._in_order(arguments))
        arguments.update(addresses)
        stream = private.current_stream(device)
        plan.launcher(programs, 1, 1, stream, *plan.handles, *self._in_order(arguments))

    def _complete(self, arguments: Arguments, tile: Tile) -> int:
        """Add the arguments that depend on the tile, and count the programs."""
        arguments.update(tile)
        if self._derived:
            arguments.update(self._derived(arguments))
        return self._programs(arguments)

    def _list_candidates(self, arguments: Arguments, device: torch.device) -> dict[str, _Candidate]:
        if unknown := arguments.keys() - self._known:
            raise TypeError(f"{self.full_name} has no argument named {sorted(unknown)}")
        for name in self._tensors:
            for tensor in _tensors_in([arguments[name]]):
                if tensor.device != device:
                    raise ValueError(f"{name} is on {tensor.device}, and other tensors on {device}")
        card, candidates = card_of(device), {}
        facts = {"arch": card.arch, "multiprocessors": card.multiprocessors}
        for tile in self._candidates(arguments | facts):
            programs = self._complete(complete := dict(arguments), facts | tile)
            names = [*self._names, *(name for name in OPTIONS if name in complete)]
            label = " ".join(f"{name}={value}" for name, value in tile.items())
            candidates[label] = _Candidate(facts | tile, programs, {n: complete[n] for n in names})
        return candidates

    def _is_small(self, arguments: Arguments) -> bool:
        tensors = _tensors_in(map(arguments.get, self._sized))
        return max(map(Tensor.numel, tensors), default=0) < tuning.SMALL_INPUT

    def _key(self, arguments: Arguments) -> str:
        """The key in tuning's cache. It has no size, so a new image size is not tuned again."""

        def short(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({','.join(map(short, value))})"
            return str(value.dtype if isinstance(value, Tensor) else value).removeprefix("torch.")

        names = self._tensors + self._constants
        given = (f"{n}={short(arguments[n])}" for n in names if arguments.get(n) is not None)
        return " ".join((self.full_name, *given))

    def _plan(self, key: tuple, arguments: Arguments, device: torch.device) -> _Plan | None:
        candidates = self._list_candidates(arguments, device)
        labels, fixed = list(candidates), tuning.fixed_choice()
        if candidates[labels[0]].programs <= 0:
            return None
        untuned = not fixed and len(labels) > 1 and self._is_small(arguments)
        if fixed or untuned:
            choice = tuning.Choice(labels[fixed.tile % len(labels) if fixed else 0])
        else:
            trial = functools.partial(self._time_candidates, candidates, arguments, device)
            choice = tuning.choose("tiles", self._key(arguments), labels, device, trial)

        errors = []
        for candidate in map(candidates.__getitem__, dict.fromkeys([choice.label, *labels])):
            try:  # the first that fits this GPU
                plan = _Plan(candidate.tile, *_load(self._compile(candidate)), untuned)
            except triton.TritonError as error:
                errors.append(error)
                continue
            if choice.final:
                self._plans[key] = plan
            return plan
        raise errors[0]

    def _compile(self, candidate: _Candidate) -> Any:
        return self.jit.warmup(grid=(1,), **candidate.arguments)

    def _time_candidates(
        self, candidates: dict[str, _Candidate], arguments: Arguments, device: torch.device
    ) -> trials.Results:
        if arguments.get(self._skipped_by) == 0:
            raise trials.Inconclusive
        # Not `triton.AsyncCompileMode`: Triton 3.6 cannot compile again once that is interrupted.
        with ThreadPoolExecutor(initializer=lambda: torch.cuda.set_device(device)) as pool:
            compiled = {label: pool.submit(self._compile, c) for label, c in candidates.items()}

        def run(label: str) -> None:
            (launcher, handles), candidate = _load(compiled[label].result()), candidates[label]
            values = *handles, *self._in_order(candidate.arguments)
            launcher(candidate.programs, 1, 1, private.current_stream(device.index), *values)

        changed = self.writes, self.updates, self.sums
        read = [name for name in self._tensors if all(name not in each for each in changed)]
        buffers = trials.Buffers(*(_tensors_in(map(arguments.get, n)) for n in (read, *changed)))
        return trials.check_and_time({k: functools.partial(run, k) for k in candidates}, buffers)


def _load(compiled: Any, may_retry: bool = True) -> tuple[Callable[..., None], tuple]:
    """Put a compiled kernel on the current GPU. Gives a plan's `launcher` and `handles`."""
    try:
        compiled[1, 1, 1]  # unlike `compiled.run`, this tries again after a load that failed
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        if not may_retry:
            raise torch.OutOfMemoryError(f"the GPU has no room for a kernel: {error}") from None
        torch.cuda.empty_cache()  # the driver cannot use what PyTorch has cached
        return _load(compiled, may_retry=False)
    if KNOWN_LAUNCHER:
        return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    return lambda x, y, z, stream, *values: compiled[x, y, z](*values, stream=stream), ()


def triton_kernel(**options: Any) -> Callable[[Callable[..., None]], TritonKernel]:
    """A decorator that makes a function a `TritonKernel` with these options."""
    return functools.partial(TritonKernel, **options)


def _kind(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    if annotation is int or annotation is tl.int64:
        return "size"
    if annotation is float:
        return "float"
    if annotation is tl.constexpr:
        return "constant"
    for word, kind in (("Unaligned", "unaligned"), ("tuple", "tuple"), ("tensor", "pointer")):
        if word in str(annotation):
            return kind
    raise TypeError(f"{parameter} must be annotated as a tensor, tuple, constexpr, int or float")


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """A plain loop, which is far quicker than pytree's. Every launch on a small input runs it."""
    tensors = []
    for value in values:
        if isinstance(value, tuple):
            tensors += _tensors_in(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors


def _tuple_key(values: tuple | None) -> tuple | None:
    """What Triton specialises on in a tuple."""
    return values and tuple(
        [
            (v.dtype, v.get_device(), not v.data_ptr() & 15)
            if isinstance(v, Tensor)
            else (_tuple_key(v) if isinstance(v, tuple) else v)
            for v in values
        ]
    )


def tiles_of(names: Sequence[str], *rows: Sequence[int]) -> list[Tile]:
    """Candidates from a table with these columns."""
    return [dict(zip(names, row, strict=True)) for row in rows]


def cdiv(size: int, block: int) -> int:
    """`triton.cdiv` without its microseconds of overhead on the host."""
    return -(-size // block)


@triton.constexpr_function
def side(channels: int) -> int:
    """The smallest tile side that holds `channels`: a power of two, and 16 for `tl.dot`."""
    return max(16, 1 << (channels - 1).bit_length())
