"""Gives each case a fresh process. One for each core may compile, but one at a time is timed."""

import math
import multiprocessing
import os
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

Case = TypeVar("Case", bound=Hashable)
Result = TypeVar("Result")
# Inside `with alone():` the other processes are idle. All of them must enter it equally often.
Alone = Callable[[], AbstractContextManager[None]]


def measure_each(
    measure: Callable[[Case, Alone], Result], cases: Sequence[Case], jobs: int
) -> dict[Case, Result]:
    cores = len(os.sched_getaffinity(0))
    if jobs > 1:  # Each process would start a compiler for every core.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(math.ceil(cores / jobs))
    context = multiprocessing.get_context("spawn")
    results: dict[Case, Result] = {}
    for first in range(0, len(cases), jobs):
        wave = cases[first : first + jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            turns = _Turns(manager.Barrier(len(wave)), manager.Lock(), manager.Semaphore(cores))
            run = partial(turns.run, measure)
            futures = {case: pool.submit(run, case) for case in wave}
            results |= {case: future.result() for case, future in futures.items()}
    return results


class _Turns(NamedTuple):
    barrier: Any
    lock: Any
    cores: Any

    def run(self, measure: Callable[[Case, Alone], Result], case: Case) -> Result:
        try:
            with self.cores:
                return measure(case, self._alone)
        except BaseException:
            traceback.print_exc()  # The others fail too, and their error may be the one raised.
            self.barrier.abort()
            raise

    @contextmanager
    def _alone(self) -> Iterator[None]:
        self.cores.release()
        self.barrier.wait()
        with self.lock:
            yield
        self.barrier.wait()
        self.cores.acquire()
