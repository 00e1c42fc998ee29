"""The native module, against a driver that only takes notes."""

import os
import shutil
import subprocess
import sys

import pytest

from quant_bitblas_bridge import _native

DRIVER = r"""
#include <stdio.h>
static long current;
int cuInit(void) { return 0; }
int cuDriverGetVersion(int* version) { *version = 13000; return 0; }
int cuGetErrorString(int error, const char** text) { *text = "too many resources"; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(long* context, int device) { *context = 100 + device; return 0; }
int cuCtxGetCurrent(long* context) { *context = current; return 0; }
int cuCtxPushCurrent_v2(long context) { current = context; return 0; }
int cuCtxPopCurrent_v2(long* context) { printf("left %ld\n", current); current = 0; return 0; }
int cuModuleLoadData(long* module) { *module = 1; return 0; }
int cuModuleUnload(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuLaunchKernel(void* f, int x, int y, int z, int tx, int ty, int tz, int shared, long stream, long** a) {
    if (stream == 13) return 701;
    printf("gpu %ld stream %ld grid %d %d C %ld A %ld m %d\n", current, stream, x, y, *a[0], *a[1], *(int*)a[2]);
    return 0;
}
"""
PROGRAM = """
import _native
kernel = _native.Kernel(3, b"", "name", ["C", "A", "m"], [32, 1, 1], 5, 2, 0, [32, 64])
for addresses, rows, stream in [(16, 0, 7), (16, 131073, 7), (16, 1, 13), (8, 1, 7), (0, 1, 7), (16, -1, 7)]:
    try:
        kernel.launch([addresses, 0, 0, 0, 0, 32], rows, stream)
    except (ValueError, RuntimeError) as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_launches_follow_their_gpu_and_stream_and_report_errors(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True
    )
    shutil.copy(_native.__file__, tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-u", "-c", PROGRAM], cwd=tmp_path, env=environment, text=True)
    assert output.splitlines() == [
        "left 103",
        "gpu 103 stream 7 grid 5 65535 C 32 A 16 m 131070",
        f"gpu 103 stream 7 grid 5 2 C {32 + 64 * 131070} A {16 + 32 * 131070} m 3",
        "left 103",
        "left 103",
        "launching the operator failed with CUDA error 701: too many resources",
        *["a tensor is missing, or is not aligned to 16 bytes"] * 2,
        "the number of rows is negative",
    ]
