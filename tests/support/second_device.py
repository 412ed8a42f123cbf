"""A simulated accelerator. Its tensors hold real values in host memory, but mix with host tensors only as CUDA's do.

It also counts the operations for which a host would have to wait. It simulates no kernel, DeepSpeed or NCCL. A process
can register only one such backend, and never remove it, so import this only in a process of the test's own.
"""

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # Otherwise `Module.to` would untie tied weights.

_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # Their indices may be on the host.
_READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2}

host_waits = []  # The operations so far whose results the host has needed.


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.values_on_host = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_on_host})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        # Inference mode skips autograd, which is what usually breaks these into the operators that have kernels.
        if operator.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})
        return _compute(operator, args, kwargs or {})


def _compute(operator, args, kwargs):
    kind, tensors = operator.overloadpacket, [leaf for leaf in tree_flatten((args, kwargs))[0] if torch.is_tensor(leaf)]
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.dim() > 0]
    may_mix = kind in _COPIES or (kind in _INDEXING and isinstance(args[0], OnDevice))
    if (on_host and not may_mix) or kwargs.get("generator"):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")

    stays = kwargs.get("device") is None or kwargs["device"].type == DEVICE.type
    by_mask = kind is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if kind in _READS or by_mask or not stays or (kind is aten.copy_ and not isinstance(args[0], OnDevice)):
        host_waits.append(operator)

    host_args, host_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.values_on_host, (args, kwargs))
    result = operator(*host_args, **host_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    written = {id(getattr(tensor, "values_on_host", tensor)): tensor for tensor in tensors if not operator.is_view}
    # A view is an inference tensor if its base is, whatever the mode.
    with torch.inference_mode(args[0].is_inference() if operator.is_view else torch.is_inference_mode_enabled()):
        wrapped = tree_map_only(Tensor, lambda t: written[id(t)] if id(t) in written else OnDevice(t), result)
    return wrapped if stays else result


def _factory(operator):
    return lambda *args, **kwargs: _compute(operator, args, kwargs)


# These have no tensor argument to dispatch on. `torch.tensor` fills its result by `_copy_from`.
_ARANGES = aten.arange.default, aten.arange.start, aten.arange.start_step
_library = torch.library.Library("aten", "IMPL")
for _operator in (aten.empty.memory_format, aten.empty_strided.default, *_ARANGES):
    _library.impl(_operator, _factory(_operator), "PrivateUse1")
_library.impl(
    "_copy_from", lambda source, target, *_: _compute(aten.copy_.default, (target, source), {}), "PrivateUse1"
)
