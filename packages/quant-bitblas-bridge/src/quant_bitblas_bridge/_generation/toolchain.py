"""Finds BitBLAS and nvcc, and runs them in child processes."""

import contextlib
import json
import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from .._config import Config
from .._store import Kernel
from . import child, schedules, source
from .schedules import Schedule

BITBLAS = "0.1.0.post1"
_DRIVER_FUNCTIONS = (
    *("cuDeviceGetName", "cuFuncSetAttribute", "cuGetErrorName", "cuLaunchKernel", "cuMemsetD32_v2"),
    *("cuModuleGetFunction", "cuModuleGetGlobal_v2", "cuModuleLoadData", "cuModuleUnload"),
    *("cuTensorMapEncodeIm2col", "cuTensorMapEncodeTiled"),
)


class KernelError(RuntimeError):
    """One schedule cannot be built. Another may."""


def _nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(os.path.join(home, "bin") for home in homes if home)]
    return shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def generator_problem() -> str | None:
    """What to install before operators can be generated here, or None."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return "BitBLAS runs on x86-64 Linux only; generate operators there, and copy the cache"
    problems = []
    if _version("bitblas") != BITBLAS or not all(map(_version, child.LIBRARIES)):
        problems.append(
            f"bitblas {BITBLAS} and its libraries: install quant-bitblas-bridge with its extra, "
            "in a clone by: pip install './packages/quant-bitblas-bridge[generate]'"
        )
    if _nvcc() is None:
        problems.append("nvcc: install the CUDA toolkit, 12 or later, and put its bin folder on PATH or set CUDA_HOME")
    return "generating needs " + "; and ".join(problems) if problems else None


def _last_words(output: str) -> str:
    lines = output.strip().splitlines() or ["it gave no reason"]
    return next((line for line in lines if re.search(r"\b(error|fatal)\b *:", line)), lines[-1]).strip()


class _Child:
    """A BitBLAS process. It starts when it is first asked, and again if a request killed it."""

    def __init__(self, folder: Path, number: int) -> None:
        self._folder, self._log = folder, folder / f"child-{number}.log"
        self._process: subprocess.Popen[str] | None = None

    def _start(self) -> subprocess.Popen[str]:
        # The parent's module path, so that the child finds the BitBLAS that the parent has checked.
        path = os.pathsep.join(os.path.abspath(own) for own in sys.path if own)
        with self._log.open("w") as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", child.__file__, str(self._folder / "libcuda.so.1")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self._folder,  # where BitBLAS overwrites out.log, and TVM keeps pickles
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path, "TMPDIR": str(self._folder)},
            )
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError(f"BitBLAS does not start: {self._cause_of_death(process)}")
        return process

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        process = self._process or self._start()
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
        line = process.stdout.readline()
        answer = json.loads(line) if line else {"error": self._cause_of_death(process)}
        if "error" in answer:
            raise KernelError(f"BitBLAS failed: {answer['error']}")
        return answer

    def _cause_of_death(self, process: subprocess.Popen[str]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)  # its pipe closes before its traceback is written
        self.stop()
        return _last_words(self._log.read_text(errors="replace"))

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


class Toolchain:
    def __init__(self, folder: Path, pool: ThreadPoolExecutor, children: list[_Child], targets: Sequence[int]) -> None:
        self._folder, self._pool, self._nvcc = folder, pool, _nvcc() or "nvcc"
        self._started: dict[tuple[Config, Schedule], Future[Kernel]] = {}
        self._idle: queue.LifoQueue[_Child] = queue.LifoQueue()
        for own in children:
            self._idle.put(own)
        self.architectures = sorted(set(targets))
        known = self._run("--list-gpu-code").split()
        if unknown := [target for target in targets if target < 80 or f"sm_{target}" not in known]:
            raise ValueError(f"cannot build for sm_{unknown[0]}: it must be 80 or later, and known to {self._nvcc}")
        self.cuda = [int(part) for part in re.findall(r"release (\d+)\.(\d+)", self._run("--version"))[0]]
        (folder / "driver.c").write_text("".join(f"int {name}(void) {{ return 100; }}\n" for name in _DRIVER_FUNCTIONS))
        linking = "-shared", "-Xcompiler=-fPIC", "-Xlinker=-soname=libcuda.so.1", "-cudart=none"
        self._run(*linking, "driver.c", "-o", "libcuda.so.1")
        bundled = Path(str(metadata.distribution("bitblas").locate_file("bitblas/3rdparty")))
        for name, headers in {"tilelang": "tilelang/src", "cutlass": "cutlass/include"}.items():
            (folder / name).symlink_to(bundled / headers)  # nvcc passes paths through a shell

    def _run(self, *arguments: str) -> str:
        done = subprocess.run([self._nvcc, *arguments], cwd=self._folder, capture_output=True, text=True)
        if done.returncode:
            raise KernelError(f"nvcc failed: {_last_words(done.stdout + done.stderr)}")
        return done.stdout

    def _build(self, config: Config, schedule: Schedule, stem: str) -> Kernel:
        worker = self._idle.get()
        try:
            answer = worker.ask(source.request(config, schedule))
        finally:
            self._idle.put(worker)
        (self._folder / f"{stem}.cu").write_text(source.completed(config, schedule, answer.pop("source")))
        code = ",".join([*(f"sm_{target}" for target in self.architectures), "compute_80"])
        flags = "-std=c++17", "-w", "-Itilelang", "-Icutlass", "-arch=compute_80", f"-code={code}"
        self._run(*flags, "-fatbin", "-Xfatbin=-compress-all", f"{stem}.cu", "-o", f"{stem}.fatbin")
        image = (self._folder / f"{stem}.fatbin").read_bytes()
        return Kernel(schedules.text(schedule), **answer, block_rows=schedule.block_rows, image=image)

    def kernel(self, config: Config, schedule: Schedule) -> Future[Kernel]:
        """Starts building it, unless that was done before."""
        key = config, schedule
        if key not in self._started:
            self._started[key] = self._pool.submit(self._build, config, schedule, f"kernel-{len(self._started)}")
        return self._started[key]


@contextlib.contextmanager
def toolchain(architectures: Sequence[int]) -> Iterator[Toolchain]:
    if problem := generator_problem():
        raise RuntimeError(problem)
    cores = min(len(os.sched_getaffinity(0)), 32)
    with tempfile.TemporaryDirectory(prefix="quant-bitblas-") as name:
        # nvcc takes four times as long over a kernel as BitBLAS does.
        children = [_Child(Path(name), number) for number in range(-(-cores // 4))]
        pool = ThreadPoolExecutor(cores)
        try:
            yield Toolchain(Path(name), pool, children, architectures)
        finally:
            pool.shutdown(cancel_futures=True)
            for own in children:
                own.stop()
