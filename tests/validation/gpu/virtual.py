"""A sitecustomize.py that lets the CPU play GPUs under either framework, and stands in for libcuda.

VIRTUAL_GPUS says how many. VIRTUAL_GPU_FAULT is a GPU's number, a method of its Device, and `spoilt` or `slow`.
"""

import ctypes
import os
import sys
import time
from importlib.machinery import PathFinder
from types import SimpleNamespace

COUNT = int(os.environ.get("VIRTUAL_GPUS", 0))
FREE_BYTES = 8 << 20
# By CUdevice_attribute. The peaks that follow from these are within any CPU's reach: 0.1 GB/s for its memory.
ATTRIBUTES = {13: 1, 16: 1, 36: 1000, 37: 400, 75: 8}


def with_gpus(folder, count, listed=None, cards=None, **more):
    """The environment in which a worker has `count` GPUs, and nvidia-smi lists that many, or `listed`, or `cards`."""
    import shutil

    from tests.validation.gpu.captures import capture, on_the_path

    shutil.copy(__file__, folder / "sitecustomize.py")
    slow_link = {"pci/pci_gpu_link_info/pcie_gen/max_link_gen": "N/A"}  # so that no copy is too slow for it
    environment = on_the_path(folder, capture(*(slow_link | one for one in cards or [{}] * (listed or count))))
    return environment | {"PYTHONPATH": str(folder), "VIRTUAL_GPUS": str(count), **more}


class Changed:
    """A module, but for some of its attributes."""

    def __init__(self, module, **changes):
        vars(self).update(changes, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def for_tensorflow(ours):
    config, context = ours.tf.config, sys.modules["tensorflow.python.eager.context"]
    physical, logical = config.list_physical_devices, config.list_logical_devices
    visible = [config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(COUNT)]
    gpus = list(visible)

    def set_visible_devices(devices, kind):
        visible[:] = devices

    def list_logical_devices(kind=None):
        if len(visible) > 1 and not context.context()._initialized:
            config.set_logical_device_configuration(physical("CPU")[0], [config.LogicalDeviceConfiguration()] * COUNT)
        return logical("CPU")[: len(visible)] if kind == "GPU" else logical(kind)

    config.list_physical_devices = lambda kind=None: gpus if kind == "GPU" else physical(kind)
    config.set_visible_devices, config.list_logical_devices = set_visible_devices, list_logical_devices
    config.experimental.set_memory_growth = lambda *_: None


def for_torch(ours):
    torch, logits, taken = ours.torch, ours.Network.logits, []
    cuda = SimpleNamespace(init=lambda: None, device_count=lambda: COUNT, set_device=taken.append)
    ours.torch = Changed(torch, cuda=cuda, version=SimpleNamespace(cuda="12.8"), device=lambda *_: torch.device("cpu"))
    ours.distributed = Changed(
        ours.distributed, init_process_group=lambda _: torch.distributed.init_process_group("gloo")
    )
    ours.Network.logits = lambda *arguments: (logits(*arguments)[0], bool(taken))


def with_fault(make_device):
    number, method, kind = os.environ["VIRTUAL_GPU_FAULT"].split()

    def make(ordinal):
        device = make_device(ordinal)
        right = getattr(device, method)

        def slow(*arguments):
            time.sleep(0.05)
            return right(*arguments)

        def spoilt(*arguments):
            array = device.get(right(*arguments)).copy()
            array.flat[7] = 12345
            return device.put(array)

        if ordinal == int(number):
            setattr(device, method, {"slow": slow, "spoilt": spoilt}[kind])
        return device

    return make


class AfterImport:
    def find_spec(self, name, path, target=None):
        stand_in = {"programs.frameworks.tensorflow": for_tensorflow, "programs.frameworks.torch": for_torch}.get(name)
        if not stand_in:
            return None
        spec = PathFinder.find_spec(name, path)
        code = spec.loader.get_code(name)

        def load(module):
            exec(code, vars(module))
            stand_in(module)
            if "VIRTUAL_GPU_FAULT" in os.environ:
                module.device = with_fault(module.device)

        spec.loader = SimpleNamespace(create_module=lambda spec: None, exec_module=load)
        return spec


def library(name, *more, real=ctypes.CDLL, **options):
    def put(pointer, value):
        pointer.contents.value = value
        return 0

    def get_uuid(raw, device):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = int(visible.split(",")[device.value]) if visible else device.value
        raw.raw = (index + 1).to_bytes(16, "big")
        return 0

    if name != "libcuda.so.1":
        return real(name, *more, **options)
    idle = ("cuInit", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2")
    return SimpleNamespace(
        **dict.fromkeys(idle, lambda *_: 0),
        cuDeviceGet=put,
        cuDeviceGetUuid=get_uuid,
        cuMemGetInfo_v2=lambda free, total: put(free, FREE_BYTES),
        cuDeviceGetAttribute=lambda value, number, device: put(value, ATTRIBUTES.get(number, 0)),
    )


if COUNT:
    sys.meta_path.insert(0, AfterImport())
    ctypes.CDLL = library
