"""Every private PyTorch name that the package uses, each with a fallback.

If a new PyTorch drops one of them, the package gets slower and keeps working.
"""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: list[str] = []  # the names for which a fallback is in use


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name)
        return fallback


def _map_containers(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _map_containers(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_map_containers(function, v) for v in tree])
    return function(tree)


tree_map = _find("torch.utils._pytree:tree_map", _map_containers)


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and the same containers with None for each leaf."""
    leaves: list[Any] = []
    return leaves, tree_map(leaves.append, tree)


def tree_leaves(tree: Any) -> list[Any]:
    return tree_flatten(tree)[0]


def _foreach(name: str) -> Callable[[Sequence[Tensor], Any], Any]:
    def one_by_one(tensors: Sequence[Tensor], other: Any) -> list[Tensor]:
        others = other if isinstance(other, Sequence) else [other] * len(tensors)
        return list(map(getattr(Tensor, name), tensors, others))

    return _find(f"torch:_foreach_{name}", one_by_one)


foreach_add_, foreach_copy_, foreach_mul_ = map(_foreach, ["add_", "copy_", "mul_"])
foreach_sub, foreach_sub_ = map(_foreach, ["sub", "sub_"])

# Without this, a `DataLoader` of scenes needs a `collate_fn`.
collate_map = _find("torch.utils.data._utils.collate:default_collate_fn_map", {})

# Ordinary tensors, and those that stand for them while a call is traced.
PLAIN_TENSORS = (
    nn.Parameter,
    Tensor,
    _find("torch._subclasses.fake_tensor:FakeTensor", Tensor),
    _find("torch._subclasses.functional_tensor:FunctionalTensor", Tensor),
)

# These run for every launch, and their public versions take up to a few microseconds longer.
current_device = _find("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream = _find(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
any_requires_grad = _find(
    "torch._C:_any_requires_grad",
    lambda *args: any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(args)),
)

# Without these we assume that something is watching, so every call goes through the dispatcher.
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", lambda: 2)
_mode_at = _find("torch._C:_get_dispatch_stack_at", lambda index: None)
transforming = _find("torch._C:_are_functorch_transforms_active", lambda: True)
_profiling = _find("torch._C:_autograd._profiler_enabled", lambda: True)
_saved_tensors_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda _: True)
keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)

_DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
_push_mode = _find("torch.utils._python_dispatch:_push_mode")
_pop_mode = _find("torch.utils._python_dispatch:_pop_mode")
CAN_RECORD = bool(_DispatchMode and _push_mode and _pop_mode)
CAN_RECORD &= "torch._C:_get_dispatch_stack_at" not in MISSING


class RecordingMode(_DispatchMode or object):  # type: ignore[misc]
    """A dispatch mode that sees what our operators do inside, instead of the operators."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it never runs while compiling, and skipping would import the compiler

    def __enter__(self) -> None:
        # The base class also sets flags for the whole process. Two threads can leave those set,
        # and `torch.compile` then compiles nothing.
        _push_mode(self)

    def __exit__(self, *exception: Any) -> None:
        _pop_mode()


def active_recorder() -> Any:
    """This thread's `RecordingMode`, or None."""
    return (
        mode if dispatch_modes() == 1 and isinstance(mode := _mode_at(0), RecordingMode) else None
    )


def watched() -> bool:
    """Whether a dispatch mode, a `torch.func` transform or the profiler must see our operators."""
    return active_recorder() is None if dispatch_modes() else transforming() or _profiling()


def has_saved_tensors_hooks() -> bool:
    return _saved_tensors_hooks(True) is not None


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "_backward_hooks", True))


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves only `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing it takes."""
    if torch.__version__ >= "2.15":  # its marker may have another name by then
        return torch.compiler.assume_constant_result(function)
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Where PyTorch defines some of its operators, and the Python wrappers around them. `accelerate`
# leaves code alone that calls into a module which it does not know.
OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg")
WRAPPER_MODULES = ["torch._tensor", "torch._VF", "torch._jit_internal", "torch.utils._contextlib"]
WRAPPER_MODULES += ["torch._dynamo.mutation_guard"]  # the compiler wraps `nn.Module.__init__`

# The attributes of a module that hold its parts and its hooks.
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
COMPILED = "_orig_mod"  # the child of `torch.compile`'s wrapper, and so a prefix of its keys
# Without those attributes every module counts as hooked, so it calls its children.
_GLOBAL_HOOKS = [_find(f"torch.nn.modules.module:_global{kind}") for kind in HOOKS]
_HOOKS_UNKNOWN = None in _GLOBAL_HOOKS or bool(
    {CHILDREN, PARAMETERS, BUFFERS, *HOOKS} - {*vars(nn.Module())}
)


def has_hooks(module: nn.Module) -> bool:
    # PyTorch 2.14's compiler guards these entries, but not the attributes, and so would reuse one
    # block's graph for another that has a hook. Older ones guard neither, and cannot trace `bool`.
    state = module.__dict__
    return _HOOKS_UNKNOWN or not not (  # noqa: SIM208
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


@constant_while_compiling
def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules. The FLOP counter's hooks do not count."""
    if _HOOKS_UNKNOWN or not any(_GLOBAL_HOOKS):
        return _HOOKS_UNKNOWN
    owners = [getattr(hook, "__self__", None) for kind in _GLOBAL_HOOKS for hook in kind.values()]
    return not all(isinstance(owner, ModuleTracker) for owner in owners)


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside `torch.compile`'s wrapper, if this is one."""
    return getattr(module, COMPILED, None)
