"""A stand-in for a CUDA graph on the CPU: it records ops and launches, and replays them without the step's Python."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

_HOST_METHODS = {"tolist", "numpy", "cpu", "__array__", "tensor", "as_tensor"}
_HOST_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotCapturable(RuntimeError):
    pass


def capture(work):
    """Like a real capture, this leaves memory as it was."""
    tape, launch = _Tape(), InterpretedFunction.run
    InterpretedFunction.run = lambda kernel, *arguments, **keywords: tape.note(launch, (kernel, *arguments), keywords)
    try:
        with _NoHostValues(), tape:
            work()
    finally:
        InterpretedFunction.run = launch
        for storage, content in tape.overwritten.values():
            storage.copy_(content)
    return tape.replay


class _NoHostValues(TorchFunctionMode):
    """On a CPU tensor these never reach the dispatcher, but on a GPU they would wait for it or copy from the host."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if getattr(function, "__name__", "") in _HOST_METHODS:
            raise NotCapturable(function.__name__)
        return function(*arguments, **keywords or {})


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            needs_host = any(index.dtype == torch.bool for index in _tensors(arguments[1]))
        else:
            needs_host = name == "lift_fresh" or _HOST_TAGS & set(function.tags)
        if needs_host:
            raise NotCapturable(str(function))
        given = {_address(tensor): tensor.untyped_storage() for tensor in _tensors((arguments, keywords))}
        if function._schema.is_mutable:
            self.overwritten |= {at: (it, it.clone()) for at, it in given.items() if at not in self.overwritten}
        result = function(*arguments, **keywords)
        if not function.is_view:
            self.note(function, arguments, keywords, [None if _address(t) in given else t for t in _tensors(result)])
        return result

    def note(self, function, arguments, keywords, results=()):
        with _disable_current_modes():
            self.calls.append((function, *tree_map_only(torch.Tensor, torch.detach, (arguments, keywords, results))))

    def replay(self):
        for function, arguments, keywords, results in self.calls:
            for kept, fresh in zip(results, _tensors(function(*arguments, **keywords)), strict=True):
                if kept is not None:
                    kept.copy_(fresh)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
