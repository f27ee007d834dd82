"""GPU substitutes: one runs the Triton kernels in the interpreter, and one compiles them for an H100."""

import contextlib
import functools
import itertools
import re
import subprocess
import tempfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from rnnhub.kernels import dispatch
from rnnhub.kernels.cuda import device

H100 = device.DeviceProperties(multiprocessor_count=132, shared_memory=227 * 1024)


@contextlib.contextmanager
def _patch_gpu(launch, properties):
    with (
        mock.patch.multiple(device, launch_kernel=launch, get_properties=lambda _: properties),
        mock.patch.object(dispatch, "require_triton", lambda _: None),
    ):
        yield


def interpret_kernels(properties=H100):
    """Return a context in which `backend="triton"` accepts CPU tensors. The interpreter's bfloat16 is incorrect."""
    return _patch_gpu(functools.partial(_interpret_kernel, properties.multiprocessor_count), properties)


@functools.cache
def _rewrite_for_interpreter(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _interpret_kernel(multiprocessor_count, kernel, _, grid, *arguments, launch_cooperative_grid=False, **options):
    """Interpret `kernel`. Triton's own loop runs programs sequentially, which would deadlock at a grid barrier."""
    grid, builder = (*grid, 1, 1)[:3], interpreter.interpreter_builder
    assert not launch_cooperative_grid or np.prod(grid) <= multiprocessor_count
    parameters = zip(kernel.params, arguments, strict=True)
    values = [value if parameter.is_constexpr else interpreter._implicit_cvt(value) for parameter, value in parameters]
    builder.set_grid_dim(*grid)
    with contextlib.ExitStack() as stack:
        stack.callback(interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        stack.enter_context(
            mock.patch.object(JITFunction, "__call__", lambda f, *a, **k: _rewrite_for_interpreter(f.fn)(*a, **k))
        )
        # Triton 3.6 converts an array of one element, which NumPy 2.4 refuses.
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda self: int(self.handle.data.item())))
        for outer_indices in itertools.product(*map(range, grid[1:])):
            programs = [(index, *outer_indices) for index in range(grid[0])]
            for concurrent_programs in [programs] if launch_cooperative_grid else [[program] for program in programs]:
                _CooperativeScheduler(concurrent_programs).run(lambda: _rewrite_for_interpreter(kernel.fn)(*values))


class _CooperativeScheduler:
    """A scheduler that runs each program until it blocks, to maximize skew between programs and expose races."""

    def __init__(self, programs):
        self.queue, self.condition, self.poll_count = list(programs), threading.Condition(), 0

    def run(self, body):
        atomic = interpreter.interpreter_builder.create_atomic_rmw

        def poll_atomic(operation, pointer, value, *args):
            self.poll_count = 0 if value.data.any() else self.poll_count + 1
            assert self.poll_count < 10_000, "the programs are deadlocked"
            if self.poll_count:
                self.queue.append(program := self.queue.pop(0))
                self._wait_until_scheduled(program)
            return atomic(operation, pointer, value, *args)

        def run_program(program):
            with self.condition, np.errstate(all="ignore"):  # masked lanes hold arbitrary values
                self._wait_until_scheduled(program)
                try:
                    body()
                finally:
                    self.queue.remove(program)
                    self.condition.notify_all()

        patched = mock.patch.object(interpreter.interpreter_builder, "create_atomic_rmw", poll_atomic)
        with patched, ThreadPoolExecutor(len(self.queue)) as pool:
            list(pool.map(run_program, list(self.queue)))

    def _wait_until_scheduled(self, program):
        self.condition.notify_all()
        self.condition.wait_for(lambda: self.queue[0] == program)
        interpreter.interpreter_builder.set_grid_idx(*program)


class Binary(NamedTuple):
    assembly: dict
    shared_memory: int
    registers: int
    spilled_bytes: int  # per thread


@contextlib.contextmanager
def compile_kernels(properties=H100):
    """Make each launch compile its kernel for sm_90 without running it, and yield the list of binaries."""
    binaries = []

    def launch(kernel, _, grid, *arguments, **options):
        signature, constants, attributes = {}, {}, {}
        for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = mangle_type(value)
                attributes[index,] = [] if isinstance(value, int) else [["tt.divisibility", 16]]
        source = ASTSource(kernel, signature, constants, attributes)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_stages": device.PIPELINE_STAGES} | options)
        binaries.append(Binary(binary.asm, binary.metadata.shared, *_read_resource_usage(binary.asm["cubin"])))

    with _patch_gpu(launch, properties):
        yield binaries


def _read_resource_usage(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
