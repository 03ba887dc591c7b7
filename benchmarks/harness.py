"""Timing, isolation and the description of the machine. Linux and macOS only, as it forks."""

import importlib.metadata
import multiprocessing
import os
import platform
import signal
import statistics
import sys
import time


def use_native_blas():
    """Restart without settings that pin OpenBLAS to a slow kernel, which would hurt the peers."""
    pinned = [name for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if name in os.environ]
    if pinned:
        environment = {name: value for name, value in os.environ.items() if name not in pinned}
        os.execve(sys.executable, sys.orig_argv, environment)


def time_call(function):
    """The seconds that a call takes, and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def measure_median_time(function, prepare=lambda: None, budget=1.0):
    """The median of 3 to 25 calls, as many as fit `budget` seconds, and the last result."""
    start_time = time.perf_counter()
    seconds = []
    while len(seconds) < 3 or (time.perf_counter() - start_time < budget and len(seconds) < 25):
        prepare()
        elapsed, result = time_call(function)
        seconds.append(elapsed)
    return statistics.median(seconds), result


def run_in_child(function):
    """The result of `function`, run in a fresh fork; None if that dies, as on `set_timeout`."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        child.join()


def set_timeout(seconds):
    """End this process after `seconds`, even inside compiled code; 0 cancels."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def describe_machine(packages):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    return f"{cores}, Python {platform.python_version()}, {versions}"
