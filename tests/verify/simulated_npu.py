"""A torch device named `npu` whose memory is the host's. As on an Ascend, float64 quietly becomes float32.

Importing this registers it for the life of the process. Its collective back end, `sccl`, is gloo underneath.
"""

import contextlib
import os
import types

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

COUNT = int(os.environ.get("SIMULATED_NPUS", 1))
aten, CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TAKE_CPU_TENSORS = aten._copy_from.default, aten.index.Tensor, aten._index_put_impl_.default

module = types.ModuleType("torch.npu")
vars(module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: COUNT,
    current_device=lambda: 0,
    set_device=lambda device: None,
    synchronize=lambda device=None: None,
    current_stream=lambda device=None: types.SimpleNamespace(synchronize=lambda: None),
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
    device=contextlib.nullcontext,
)
torch.utils.backend_registration._setup_privateuseone_for_python_backend("npu", module)
NPU = torch.device("npu", 0)


def _alias(x, device, blank):
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage
    aten.set_.source_Storage_storage_offset.redispatch(CPU, blank, alias, x.storage_offset(), x.shape, x.stride())
    return blank


def on_host(x):
    return x if x.is_cpu else _alias(x, torch.device("cpu"), torch.empty(0, dtype=x.dtype))


def on_device(x):
    x = x.float() if x.dtype == torch.float64 else x
    return _alias(x, NPU, torch._C._acc.create_empty_tensor((0,), x.dtype))


def through_host(operator, *args, **kwargs):
    """Runs an operator on the CPU, in the same memory."""
    originals = {}

    def lowered(x):
        if x.is_cpu and x.dim() and operator not in TAKE_CPU_TENSORS:
            raise RuntimeError(f"{operator} expected all tensors to be on the same device")
        host = on_host(x)
        originals[id(host)] = x, host
        return host

    args, kwargs = tree_map_only(torch.Tensor, lowered, (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda device: torch.device("cpu"), (args, kwargs))
    if operator is aten._copy_from.default:
        return originals[id(args[1].copy_(args[0]))][0]
    for x in (kwargs[a.name] for a in operator._schema.arguments if a.is_out):
        if not x.numel():
            x.set_()  # storage of its own, which can grow

    def raised(host):
        if id(host) not in originals:
            return on_device(host)
        x = originals[id(host)][0]
        return x if (x.shape, x.data_ptr()) == (host.shape, host.data_ptr()) else x.set_(on_device(host))

    return tree_map_only(torch.Tensor, raised, operator(*args, **kwargs))


def resize(x, size, memory_format=None):
    return x if list(x.shape) == list(size) else x.set_(on_device(torch.empty(size, dtype=x.dtype)))


libraries = [torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")]
libraries[0].fallback(through_host, "PrivateUse1")
libraries[1].impl("resize_", resize, "PrivateUse1")
for name in ("empty.memory_format", "empty_strided"):
    operator = getattr(getattr(aten, name.split(".")[0]), [*name.split("."), "default"][1])
    libraries[1].impl(name, lambda *args, op=operator, **kwargs: through_host(op, *args, **kwargs), "PrivateUse1")
views = aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default
for operator in (*views, aten.set_.source_Storage_storage_offset, aten.set_.source_Storage, aten.set_.source_Tensor):
    libraries[1].impl(operator, lambda *args, op=operator, **kwargs: op.redispatch(CPU, *args, **kwargs), "PrivateUse1")
for operator in (torch.ops.c10d.allreduce_.default, torch.ops.c10d.allgather_.default):
    libraries[2].impl(operator, lambda *args, op=operator, **kwargs: through_host(op, *args, **kwargs), "PrivateUse1")
dist.Backend.register_backend("sccl", dist.ProcessGroupGloo, devices=["cpu", "npu"])
