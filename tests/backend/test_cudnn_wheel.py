"""The binding against NVIDIA's own library and header. No GPU is needed."""

import ctypes
import os
import re
from pathlib import Path

import cudnn_double
import pytest
from support import python

import bnorm
from bnorm import inspection
from bnorm.backend.cudnn import api, rules
from bnorm.definition.problem import Problem

pytestmark = pytest.mark.cudnn
C_TYPES = {
    "double": ctypes.c_double,
    "int": ctypes.c_int,
    "size_t": ctypes.c_size_t,
    "const char *": ctypes.c_char_p,
}
ENUMS = ("cudnnStatus_t", "cudnnBatchNormMode_t", "cudnnDataType_t", "cudnnTensorFormat_t")


@pytest.fixture(scope="module")
def folder():
    return Path(os.environ["CUDNN_PATH"])


@pytest.fixture(scope="module")
def header(folder):
    text = "".join(
        (folder / f"include/cudnn_{part}.h").read_text() for part in ("version", "graph", "ops")
    )
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


@pytest.fixture(scope="module")
def library():
    return api.load()


def c_type(text):
    text = " ".join(text.split())
    if text in C_TYPES or text in ENUMS:
        return C_TYPES.get(text, ctypes.c_int)
    assert "*" in text or text.removeprefix("const ") in (
        "cudnnHandle_t",
        "cudaStream_t",
        "cudnnTensorDescriptor_t",
    )
    return ctypes.c_void_p


@pytest.mark.parametrize("name", api.SIGNATURES)
def test_signatures(header, name):
    result, arguments = re.search(
        rf"(\w+|const char \*) ?CUDNNWINAPI\s+{name}\((.*?)\);", header, re.DOTALL
    ).groups()
    kinds = tuple(
        c_type(re.sub(r"\w+\s*$", "", each)) for each in arguments.split(",") if each != "void"
    )
    assert (c_type(result), kinds) == api.SIGNATURES[name]
    letters = cudnn_double.PROTOTYPES[name.removeprefix("cudnn")].replace(" ", "")
    assert kinds == tuple(cudnn_double.KINDS[letter] for letter in letters)


@pytest.mark.parametrize("name", api.CONSTANTS)
def test_constants(header, name):
    assert int(re.search(rf"\b{name}\b[^=,]*=\s*(\d+)", header)[1]) == api.CONSTANTS[name]


def test_version_and_minimum_eps(header, library):
    numbers = (
        re.search(rf"#define CUDNN_{part} (\d+)", header)[1]
        for part in ("MAJOR", "MINOR", "PATCHLEVEL")
    )
    assert library.version == tuple(map(int, numbers))
    assert bnorm.cudnn_min_epsilon() == float(
        re.search(r"#define CUDNN_BN_MIN_EPSILON (\S+)", header)[1]
    )


def read_back(library, descriptor):
    values = [ctypes.c_int() for _ in range(9)]
    assert library.dll.cudnnGetTensor4dDescriptor(descriptor, *map(ctypes.byref, values)) == 0
    return [value.value for value in values]


@pytest.mark.parametrize(
    ("dtype", "codes"), [("float32", (0, 0)), ("float64", (1, 1)), ("float16", (2, 0))]
)
@pytest.mark.parametrize(
    ("outer", "inner", "batch", "dims", "strides"),
    [
        (4, 10, 4, [4, 3, 10, 1], [30, 10, 1]),
        (40, 1, 4, [4, 3, 10, 1], [30, 1, 3]),
        (4, 1, 4, [4, 3, 1, 1], [3, 1, 1]),
        (20_000, 1, 20_000, [20_000, 3, 1, 1], [3, 1, 1]),
    ],
)
def test_descriptors_read_back(library, dtype, codes, outer, inner, batch, dims, strides):
    order, shape, mode = rules.shape(Problem("forward", outer, 3, inner, dtype, batch=batch))
    tensor, per_channel = library.descriptors(order, dtype, shape, mode)
    assert read_back(library, tensor)[:8] == [codes[0], *dims, *strides]
    assert read_back(library, per_channel)[:5] == [codes[1], 1, 3, 1, 1]


def test_the_element_ceiling_is_real(library):
    with pytest.raises(bnorm.Error, match="NOT_SUPPORTED"):
        library.descriptors(api.NCHW, "float32", (2, 35_000, 32_000, 1), api.SPATIAL)


def test_no_driver_is_a_clean_refusal():
    code = """
        import sys, numpy as np, bnorm, fake_cupy
        sys.modules["cupy"] = fake_cupy
        print(bnorm.explain(fake_cupy.asarray(np.ones((4, 3), "f4"))).rejected["cudnn"])
    """
    result = python(code, CUDA_VISIBLE_DEVICES="", BNORM_DISABLE="triton")
    assert "cudnnCreate returned CUDNN_STATUS_NOT_INITIALIZED" in result.stdout
    assert result.stderr.count("bnorm will not use cudnn") == 1
    assert bnorm.backends()[2].available == inspection._has_driver()


def test_a_copy_that_is_loaded_is_the_one_used(folder, tmp_path):
    for name in ("libcudnn.so.9", "libcudnn_graph.so.9", "libcudnn_ops.so.9"):
        (tmp_path / name).symlink_to(folder / "lib" / name)
    (tmp_path / "libcudnn.so.9").unlink()
    (tmp_path / "libcudnn.so.9").write_bytes((folder / "lib/libcudnn.so.9").read_bytes())
    code = f"""
        import ctypes, bnorm
        from bnorm.host import process
        ctypes.CDLL("{tmp_path}/libcudnn.so.9")
        assert bnorm.cudnn_min_epsilon() == 0
        print(*(p.parent for p in process.loaded_libraries() if p.name == "libcudnn.so.9"))
    """
    assert python(code).stdout == str(tmp_path)


def test_a_missing_part_does_not_abort_the_process(folder, tmp_path):
    (tmp_path / "nvidia/cudnn/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cudnn/lib/libcudnn.so.9").write_bytes(
        (folder / "lib/libcudnn.so.9").read_bytes()
    )
    code = "import bnorm; print(bnorm.cudnn_min_epsilon())"
    result = python(code, CUDNN_PATH=str(tmp_path / "nvidia/cudnn"))
    assert result.stdout == "None"
    assert "libcudnn_graph.so.9" in result.stderr
