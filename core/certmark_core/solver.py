"""SciPy's mixed-integer solver, in a child process that keeps to a budget of its own time.

The solver's own limit goes by the wall clock, so a proof could run out of time only because other
jobs shared the cores. Here time is up once both the wall clock and the processor's have passed.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

_TICK_SECONDS = 0.02
_TIME_IS_UP = 3


class SolverKilledError(Exception):
    """A signal ended it: `stop`, or the system for lack of memory. The problem may be fine."""


class Budget:
    """Seconds for this process and its solver, which count only while they get a core."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._wall, self._cpu = seconds, time.monotonic(), time.process_time()

    @property
    def left(self) -> float:
        return self._seconds - min(time.monotonic() - self._wall, time.process_time() - self._cpu)

    def charge(self, cpu_seconds: float) -> None:
        self._cpu -= cpu_seconds


@cache
def _child() -> psutil.Popen:
    """It lasts for many solves, and ends when this process does."""
    line = [sys.executable, "-P", "-m", __name__]
    return psutil.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def processes() -> list[psutil.Process]:
    """The solver's, if it has been started."""
    return [_child()] if _child.cache_info().currsize else []


def stop() -> None:
    """End any solve, from another thread."""
    for process in processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()


def solve(problem: dict[str, Any], budget: Budget) -> Any:
    """What `scipy.optimize.milp` makes of these arguments, or None if the budget runs out."""
    if (seconds := budget.left) <= 0:
        return None
    if _child().poll() is not None:
        _child.cache_clear()
    child = _child()
    try:
        pickle.dump((problem, seconds), child.stdin)
        child.stdin.flush()
        answer, cpu_seconds = pickle.load(child.stdout)
    except BaseException as error:
        if not (has_ended := isinstance(error, EOFError | BrokenPipeError | pickle.PickleError)):
            stop()
        _child.cache_clear()
        with suppress(BrokenPipeError), child:  # This closes its pipes, and waits for it.
            pass
        if not has_ended:
            raise
        if child.returncode < 0:
            raise SolverKilledError from error
        if child.returncode != _TIME_IS_UP:
            raise RuntimeError(f"the solver ended with status {child.returncode}") from error
        answer, cpu_seconds = None, seconds
    budget.charge(cpu_seconds)
    return answer


def _serve() -> None:
    # The solver may print, and standard output is for the answers.
    answers, problems = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Any]()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    budgets: list[Budget] = []

    def listen() -> None:
        try:
            while True:
                problems.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)

    def keep_time() -> None:
        while not any(budget.left <= 0 for budget in budgets):
            time.sleep(_TICK_SECONDS)
        os._exit(_TIME_IS_UP)

    from scipy.optimize import milp

    for duty in (listen, keep_time):
        threading.Thread(target=duty, daemon=True).start()
    while True:
        problem, seconds = problems.get()
        began = time.process_time()
        budgets.append(Budget(seconds))
        answer = milp(**problem)
        budgets.clear()
        pickle.dump((answer, time.process_time() - began), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
