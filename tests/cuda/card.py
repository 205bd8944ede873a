"""A GPU that is not there. Its tensors have shapes and no values, and it keeps a list of what it is asked to do."""

import inspect
import math
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, MockTensor

aten, DEVICE = torch.ops.aten, torch.device("cuda", 0)
_RUN_TRITON = JITFunction.run
_ONLY_ALLOCATE = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
_TENSORS_PER_LAUNCH = 36  # the fewest that PyTorch's kernels for lists of tensors take


class Call(NamedTuple):
    name: str  # of an operator or a Triton kernel, or "cast", or "wait" where the host needs a result
    launches: int
    shapes: list[tuple[int, ...]]  # of its results


class Card(TorchDispatchMode):
    def __init__(self, capability, *, builds_kernels):
        """With `builds_kernels`, Triton compiles each kernel to this card's machine code, which takes seconds."""
        super().__init__()
        self.calls, self._capability, self._builds_kernels = [], capability, builds_kernels

    @contextmanager
    def plugged_in(self):
        properties = SimpleNamespace(multi_processor_count=108, major=self._capability[0], minor=self._capability[1])
        stand_ins = {
            "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
            "torch.cuda.is_available": lambda: True,
            "torch._subclasses.fake_tensor.FakeTensorMode.avoid_device_init": True,
            "torch.cuda.is_bf16_supported": lambda **_: True,
            "torch.cuda.get_device_properties": lambda *_: properties,
            "torch.cuda.device": lambda _: nullcontext(),
            "torch.Tensor.pin_memory": lambda tensor: tensor,
            "torch.utils._foreach_utils._foreach_supported_types": [torch.Tensor, FakeTensor],
            "torch.nn.functional.scaled_dot_product_attention": self._sdpa,
            "transformers.masking_utils.is_tracing": lambda *_: False,  # so that it does look at values
            "triton.runtime.jit.JITFunction.run": lambda *given, **named: self._launch_triton(*given, **named),
        }
        with ExitStack() as held:
            for name, stand_in in stand_ins.items():
                held.enter_context(patch(name, stand_in))
            # An operator without a kernel for the device would be broken up into several.
            kernels = held.enter_context(torch.library._scoped_library("aten", "IMPL"))
            kernels.impl("silu_backward", lambda *_: None, "CUDA")
            held.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            yield held.enter_context(self)

    def take(self, module):
        """Move a module here, which `Module.to` cannot do."""
        for layer in module.modules():
            for name, buffer in layer._buffers.items():
                layer._buffers[name] = torch.empty_like(buffer, device=DEVICE)
            for name, weight in layer._parameters.items():
                if weight is not None:
                    layer._parameters[name] = here = torch.empty_like(weight.data, device=DEVICE)
                    here.requires_grad_(weight.requires_grad)
                    if state := getattr(weight, "quant_state", None):
                        state.to(DEVICE)
                        here.quant_state = state

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if operator is aten._local_scalar_dense.default and args[0].is_cuda:
            self.calls.append(Call("wait", 0, []))
            return 1.0 if args[0].is_floating_point() else False
        result = operator(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
        is_free = operator.is_view or operator.namespace == "prim" or name.startswith(_ONLY_ALLOCATE)
        if not is_free and any(each.is_cuda for each in tensors):
            if name in ("_to_copy", "copy_"):
                name = _kind_of_copy(args[0 if name == "_to_copy" else 1], result, args, kwargs)
            launches = math.ceil(len(args[0]) / _TENSORS_PER_LAUNCH) if name.startswith(("_foreach", "_fused")) else 1
            shapes = [tuple(each.shape) for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            self.calls.append(Call(name, launches, shapes))
        return result

    def _launch_triton(self, kernel, *arguments, grid, warmup, num_warps=4, **named):
        inspect.signature(kernel.fn).bind(*arguments, **named)
        if self._builds_kernels:
            target = GPUTarget("cuda", 10 * self._capability[0] + self._capability[1], 32)
            driver = Mock(get_current_target=lambda: target, get_current_device=lambda: self._capability)
            arguments, named = tree_map_only(torch.Tensor, lambda each: MockTensor(each.dtype), (arguments, named))
            with patch.object(triton.runtime.driver, "_active", driver):
                assert _RUN_TRITON(kernel, *arguments, grid=grid, warmup=True, num_warps=num_warps, **named).asm[
                    "cubin"
                ]
        self.calls.append(Call(kernel.fn.__name__, 1, []))

    def _sdpa(self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
        """Choose a kernel by the rules of a CUDA build. A CPU build would always take the last."""
        if torch.is_autocast_enabled("cuda"):
            query, key, value = (each.to(torch.get_autocast_dtype("cuda")) for each in (query, key, value))
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        if self._capability >= (8, 0) and query.dtype != torch.float32 and attn_mask is None:
            return aten._scaled_dot_product_flash_attention(query, key, value, **options)[0]
        if key.shape[1] != query.shape[1]:
            return aten._scaled_dot_product_attention_math(query, key, value, enable_gqa=enable_gqa, **options)[0]
        if attn_mask is not None:
            if attn_mask.dtype == torch.bool:
                attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -math.inf)
            attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True, **options)[0]


def _kind_of_copy(source, result, args, kwargs):
    if source.device == result.device:
        return "copy" if source.dtype == result.dtype else "cast"
    return "transfer" if kwargs.get("non_blocking") or any(args[2:]) else "wait"
