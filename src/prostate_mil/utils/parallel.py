"""A process pool in which a job that crashes or hangs does not affect the others."""

import faulthandler
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor, process_executor

from prostate_mil.errors import InputError, StudyError

JOB_TIMEOUT_MINUTES = 15
CRASH_REASON = (
    f"its process crashed, or ran for over {JOB_TIMEOUT_MINUTES} minutes. A file is probably "
    "corrupt, or the machine is out of memory."
)
DEFAULT_MAX_WORKERS = 16

_SHUTDOWN_TIMEOUT_SECONDS = 10
_THREAD_COUNT_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


def format_failure_reason(error: Exception) -> str:
    """Return `error` as a one-line `reason`. An `InputError` ends the run, so it is re-raised."""
    if isinstance(error, InputError):
        raise error
    text = " ".join(str(error).split())
    return text if isinstance(error, StudyError) else f"unexpected {type(error).__name__}: {text}"


def run_jobs[J, R](
    run_job: Callable[[J], R],
    jobs: Sequence[J],
    on_crash: Callable[[J], R],
    workers: int | None = None,
    default_max_workers: int = DEFAULT_MAX_WORKERS,
    isolate: bool = True,
    timeout_seconds: float = 60 * JOB_TIMEOUT_MINUTES,
) -> Iterator[R]:
    """Yield the outcome of each job, in order of completion.

    A crash or a timeout interrupts every running job. Those are run again one at a time, and only
    a job that also fails alone is passed to `on_crash`.

    Args:
        run_job: Runs one job in a worker process.
        jobs: The jobs, which must be picklable.
        on_crash: Returns, in this process, the outcome of a job that crashed or timed out.
        workers: The process count. By default, one per core up to `default_max_workers`.
        default_max_workers: See `workers`.
        isolate: If False, run the jobs in this process, which starts sooner but has no timeout.
        timeout_seconds: The time limit of one job.
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, got {workers}.")
    if not isolate:
        yield from map(run_job, jobs)
        return
    worker_count = min(workers or min(cpu_count(), default_max_workers), len(jobs))
    run_timed_job = partial(_run_with_timeout, run_job, timeout_seconds)
    pending_jobs = deque(jobs)
    while pending_jobs:
        interrupted_jobs: list[J] = []
        yield from _run_until_crash(run_timed_job, pending_jobs, worker_count, interrupted_jobs)
        for job in interrupted_jobs:
            crashed_jobs: list[J] = []
            yield from _run_until_crash(run_timed_job, deque([job]), 1, crashed_jobs)
            yield from map(on_crash, crashed_jobs)


def _run_until_crash[J, R](
    run_job: Callable[[J], R], pending_jobs: deque[J], worker_count: int, interrupted_jobs: list[J]
) -> Iterator[R]:
    environment = dict.fromkeys(_THREAD_COUNT_VARIABLES, str(max(cpu_count() // worker_count, 1)))
    pool = ProcessPoolExecutor(
        worker_count, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
    )
    running_jobs: dict[Future[R], J] = {}
    try:
        while running_jobs or (pending_jobs and not interrupted_jobs):
            while pending_jobs and not interrupted_jobs and len(running_jobs) <= worker_count:
                job = pending_jobs.popleft()
                try:
                    running_jobs[pool.submit(run_job, job)] = job
                except BrokenProcessPool:
                    interrupted_jobs.append(job)
            for future in wait(running_jobs, return_when=FIRST_COMPLETED).done:
                job = running_jobs.pop(future)
                if isinstance(future.exception(), BrokenProcessPool):
                    interrupted_jobs.append(job)
                else:
                    yield future.result()
    finally:
        # Running jobs may finish first. With work pending, the pool's shutdown also prints errors.
        wait(running_jobs, timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        pool.shutdown(kill_workers=True)


def _run_with_timeout[J, R](run_job: Callable[[J], R], timeout_seconds: float, job: J) -> R:
    """Use the interpreter's watchdog thread, which ends the process even inside native code."""
    with Path(os.devnull).open("w") as null_file:
        faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=null_file)
        try:
            return run_job(job)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _initialize_worker(parent_pid: int) -> None:
    """Leave Ctrl-C to the parent, and exit when the parent dies, even by SIGKILL."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # loky would take the lazy import of PyTorch for a memory leak, and restart the worker.
    process_executor._USE_PSUTIL = False

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch_parent, daemon=True).start()
