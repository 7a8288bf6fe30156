"""A stand-in for NVIDIA's frontend that computes with PyTorch on the CPU, from the pointers and strides it gets."""

import contextlib
import ctypes
import enum
from types import SimpleNamespace

import torch

data_type = SimpleNamespace(
    FLOAT=torch.float32, HALF=torch.float16, BFLOAT16=torch.bfloat16, INT8=torch.int8, INT32=torch.int32
)
heur_mode = enum.Enum("heur_mode", "A FALLBACK")
numerical_note = enum.Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC"
)
# Each engine's name, workspace and note. Tests may change them.
ENGINES = [("atomic", 4096, "NONDETERMINISTIC"), ("tensor", 2048, "TENSOR_CORE"), ("plain", 0, None)]
runs = []  # (engine, stream)
SECONDS = {}  # By engine, for `Stopwatch`. Any other takes 1.
MEMORY = 1 << 30  # The largest allocation that succeeds.


class cudnnGraphNotSupportedError(Exception):
    pass


class Stopwatch(contextlib.ExitStack):
    """`runtime.stopwatch`'s, on the host's memory and with no clock."""

    def __init__(self, device):
        super().__init__()

    @contextlib.contextmanager
    def memory(self, size):
        if size > MEMORY:
            raise MemoryError
        buffer = ctypes.create_string_buffer(size)
        yield ctypes.addressof(buffer)

    def fill(self, pointer, size, values):
        ctypes.memmove(pointer, values.tobytes() * -(-size // values.nbytes), size)

    def download(self, pointer, array):
        ctypes.memmove(array.ctypes.data, pointer, array.nbytes)

    def poison(self, pointer, size):
        ctypes.memset(pointer, 0xFF, size)

    def seconds(self, run):
        run()
        return SECONDS.get(runs[-1][0], 1)


def create_handle():
    return SimpleNamespace(stream=None)


def set_stream(handle, stream):
    handle.stream = stream


class Tensor:
    def __init__(self, **fields):
        self.fields = fields

    def __getattr__(self, setter):
        return lambda value: self.fields.update({setter.removeprefix("set_"): value}) or self

    def view(self, pointer):
        shape, dtype = self.fields["dim"], self.fields["data_type"]
        memory = (ctypes.c_char * (torch.Size(shape).numel() * dtype.itemsize)).from_address(pointer)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, self.fields["stride"])


class pygraph:
    tensor = Tensor

    def __init__(self, **_):
        self.barred = []

    def _node(self, role, options, **operands):
        assert len(options["stride"]) > 1, "cuDNN has no 1-D form"
        self.tensors, self.role, self.options = {**operands, role: Tensor()}, role, options
        return self.tensors[role]

    def conv_fprop(self, image, weight, **options):
        return self._node("y", options, x=image, w=weight)

    def conv_dgrad(self, loss, filter, **options):
        return self._node("x", options, y=loss, w=filter)

    def conv_wgrad(self, loss, image, **options):
        return self._node("w", options, y=loss, x=image)

    def identity(self, input):
        return input

    def validate(self):
        pass

    def build_operation_graph(self):
        self.engines = list(ENGINES)

    def create_execution_plans(self, modes):
        if not self.engines:
            raise cudnnGraphNotSupportedError("no engine")

    def deselect_numeric_notes(self, notes):
        self.barred = [note.name for note in notes]

    def get_execution_plan_count(self):
        return len(self.engines)

    def get_plan_name_at_index(self, index):
        return self.engines[index][0]

    def build_plan_at_index(self, index):
        if self.engines[index][2] in self.barred:
            raise cudnnGraphNotSupportedError("barred")

    def get_workspace_size_plan_at_index(self, index):
        return self.engines[index][1]

    def execute_plan_at_index(self, pointers, workspace, index, handle):
        name, size, _ = self.engines[index]
        if name == "broken":
            raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")
        runs.append((name, handle.stream))
        if name == "idle":
            return
        ctypes.memset(workspace, 0xFF, size)
        views = {role: tensor.view(pointers[tensor]) for role, tensor in self.tensors.items()}
        leaves = {role: views[role].double().nan_to_num().requires_grad_() for role in "xw"}
        conv = getattr(torch, f"conv{len(self.options['stride'])}d")
        y = conv(*leaves.values(), groups=views["x"].shape[1] // views["w"].shape[1], **self.options)
        result = y if self.role == "y" else torch.autograd.grad(y, leaves[self.role], views["y"].double())[0]
        views[self.role].copy_(result.detach() * (1.1 if name == "wrong" else 1))
