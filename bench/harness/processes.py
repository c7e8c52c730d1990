"""Gives each case a fresh process. Several may compile at once, but only one is timed at a time."""

import math
import multiprocessing
import os
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

Case = TypeVar("Case", bound=Hashable)
Result = TypeVar("Result")
# Inside `with alone():` the other processes are idle. All of them must enter it equally often.
Alone = Callable[[], AbstractContextManager[None]]


def measure_each(
    measure: Callable[[Case, Alone], Result], cases: Sequence[Case], jobs: int
) -> dict[Case, Result]:
    if jobs > 1:  # Each process would start a compiler for every core.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(math.ceil((os.cpu_count() or 1) / jobs))
    context = multiprocessing.get_context("spawn")
    results: dict[Case, Result] = {}
    for first in range(0, len(cases), jobs):
        wave = cases[first : first + jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            run = partial(_run, measure, barrier=manager.Barrier(len(wave)), lock=manager.Lock())
            futures = {case: pool.submit(run, case) for case in wave}
            results |= {case: future.result() for case, future in futures.items()}
    return results


def _run(measure: Callable[[Case, Alone], Result], case: Case, barrier: Any, lock: Any) -> Result:
    try:
        return measure(case, partial(_alone, barrier, lock))
    except BaseException:
        traceback.print_exc()  # The others fail too, and their error may be the one raised.
        barrier.abort()
        raise


@contextmanager
def _alone(barrier: Any, lock: Any) -> Iterator[None]:
    barrier.wait()
    with lock:
        yield
    barrier.wait()
