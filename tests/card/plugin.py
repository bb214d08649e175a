"""The plugin for pytest, which runs what the driver is asked to launch. See `run.py`."""

import ctypes
import itertools
import traceback
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_void_p

import numpy as np
import pytest
import torch
import triton
from card import operators
from card.program import Program
from card.run import BUILD

driver = ctypes.CDLL(str(BUILD / "libcuda.so.1"))
capturing = c_void_p.in_dll(driver, "capturing")
compiled, programs, graph, faults, seeds = [], {}, [], [], itertools.count()


def compile_and_keep(*arguments, _compile=triton.compile, **keywords):
    compiled.append(kernel := _compile(*arguments, **keywords))
    return kernel


def allocations_around(addresses):
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    return [
        (block["address"], block["address"] + block["requested_size"])
        for block in blocks
        if block["state"] == "active_allocated"
        and any(0 <= address - block["address"] < block["size"] for address in addresses)
    ]


def prepared_launch(function, count, threads, shared_bytes, pointers):
    if function not in programs:
        programs[function] = Program(next(k for k in compiled if k.function == function).asm["ptx"])
    program = programs[function]
    assert threads == program.threads
    values = [
        int.from_bytes(ctypes.string_at(pointers[at], parameter.size), "little")
        for at, parameter in enumerate(program.parameters)
    ]
    pairs = zip(values, program.parameters, strict=True)
    bounds = allocations_around([value for value, parameter in pairs if parameter.is_pointer])
    arguments = np.array(values, np.uint64)
    return lambda: faults.extend(program.run(arguments, count, shared_bytes, bounds, next(seeds)))


@CFUNCTYPE(c_int, c_void_p, c_uint, c_uint, c_uint, c_void_p, POINTER(c_void_p))
def on_launch(function, count, threads, shared_bytes, stream, pointers):
    try:
        launch = prepared_launch(function, count, threads, shared_bytes, pointers)
        graph.append(launch) if capturing.value and stream else launch()
    except Exception:  # It cannot pass through C, and bnorm might hide it by falling back.
        faults.append(traceback.format_exc())
        return 1
    return 0


@CFUNCTYPE(None, c_int)
def on_graph(replays):
    if not replays:
        graph.clear()
    for step in [*graph]:
        step()


@pytest.fixture(autouse=True)
def without_faults():
    yield
    found, faults[:] = sorted(set(faults)), []
    assert not found, "\n".join(found)


triton.compile = compile_and_keep
for name, callback in ("on_launch", on_launch), ("on_graph", on_graph):
    c_void_p.in_dll(driver, name).value = ctypes.cast(callback, c_void_p).value
library = operators.install(lambda step: capturing.value and graph.append(step))
