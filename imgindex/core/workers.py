"""Ordered parallel map over worker processes, in which a crash fails only the job that caused it."""

import atexit
import functools
import importlib
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from imgindex.core import limits, system
from imgindex.core.errors import Error, ImageError
from imgindex.core.type_aliases import Executor

if TYPE_CHECKING:
    from concurrent.futures import Future

type _ChunkFuture = Future[list[Any]]  # evaluated on demand, unlike the annotation of a dataclass field


JOB_TIMEOUT_SECONDS = 120
IDLE_TIMEOUT_SECONDS = 30  # after which the workers of an idle pool exit
POOL_STARTUP_SECONDS = 1.0  # the approximate cost of starting a pool; shorter work runs inline
MAX_CHUNK_JOBS, TARGET_CHUNK_BYTES = 64, 2 << 20  # enough to amortize the cost of a message
CHUNKS_PER_WORKER = 16  # enough to keep workers busy while the caller commits
QUEUE_BYTES_PER_WORKER = 64 << 20
DESCRIPTORS_PER_POOL, DESCRIPTORS_PER_WORKER = 24, 2  # loky fails uncleanly if it runs out of them


class Job[Context](NamedTuple):
    """One input of `WorkerPool.map_jobs`."""

    context: Context  # stays with the caller
    argument: Any  # for the task; None if there is nothing to do
    size: int = 0  # in bytes, of what the task will read


@dataclass
class _Chunk:
    """Consecutive jobs that are sent to a worker in one message. `size` is their total in bytes."""

    jobs: list[Job[Any]]
    size: int
    future: _ChunkFuture | None = None

    @property
    def arguments(self) -> list[Any]:
        """The task arguments of the jobs that have one."""
        return [job.argument for job in self.jobs if job.argument is not None]


def count_available_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    from loky import cpu_count

    return int(cpu_count())


@dataclass(frozen=True)
class WorkerPool:
    """Where jobs run: in local processes, in the calling process or on an executor."""

    count: int | None = None  # None for every core, 0 for the calling process
    executor: Executor | None = None  # used in place of local processes
    job_timeout_seconds: int = JOB_TIMEOUT_SECONDS

    def map_jobs[Context](
        self,
        task: Callable[[Any], Any],
        jobs: Iterable[Job[Context]],
        inline_seconds: float = POOL_STARTUP_SECONDS,
        prepare: Callable[[], object] = lambda: None,
        expected_job_count: int = 0,
    ) -> Generator[tuple[Context, Any]]:
        """Yield, in order, the context of each of `jobs` with the result of `task` or the `Error` it raised.

        Jobs run in this process until they have taken `inline_seconds`, or until `expected_job_count` jobs
        are projected to take far longer. `prepare` is called once, before the first job is sent to a worker.
        """
        jobs = iter(jobs)
        elapsed_seconds, done_count, is_first_job = 0.0, 0, True
        while self.executor is None and (elapsed_seconds < inline_seconds or not self._can_start_processes()):
            job = next(jobs, None)
            if job is None:
                return
            start_time = time.perf_counter()
            result = None if job.argument is None else _run_job(task, job.argument)
            elapsed_seconds += (
                0 if is_first_job else time.perf_counter() - start_time
            )  # the first job loads kernels
            is_first_job = is_first_job and job.argument is None
            yield job.context, result
            done_count += 1
            if (
                elapsed_seconds > inline_seconds / 10
                and elapsed_seconds / done_count * expected_job_count > 3 * inline_seconds
            ):
                inline_seconds = 0
        dispatcher = _Dispatcher(self, task, prepare)
        try:
            yield from dispatcher.run_chunks(_split_into_chunks(jobs))
        except BaseException:
            dispatcher.cancel_jobs()
            raise
        dispatcher.release_pool()

    def _can_start_processes(self) -> bool:
        """Return whether workers are enabled and this process is not a daemon, which cannot have children."""
        import multiprocessing

        return self.count != 0 and not multiprocessing.current_process().daemon


def _split_into_chunks(jobs: Iterator[Job[Any]]) -> Iterator[_Chunk]:
    """Yield `jobs` in chunks of growing length, so that a short run still uses every worker.

    If `jobs` raises, the partial chunk is yielded first.
    """
    chunk, max_job_count = _Chunk([], 0), 1
    try:
        for job in jobs:
            chunk.jobs.append(job)
            chunk.size += job.size
            if len(chunk.jobs) >= max_job_count or chunk.size >= TARGET_CHUNK_BYTES:
                yield chunk
                chunk, max_job_count = _Chunk([], 0), min(max_job_count + 1, MAX_CHUNK_JOBS)
    except Exception:
        yield chunk
        raise
    yield chunk


class _Dispatcher:
    """Submits the chunks of one `map_jobs` call through a bounded queue."""

    def __init__(
        self, worker_pool: WorkerPool, task: Callable[[Any], Any], prepare: Callable[[], object]
    ) -> None:
        """Prepare to run `task` on `worker_pool`. `prepare` is called before the first submission."""
        self._task, self._prepare = task, prepare
        self._timeout_seconds = worker_pool.job_timeout_seconds
        self._is_local = worker_pool.executor is None
        self._executor: Any = worker_pool.executor
        self._worker_count = worker_pool.count or count_available_cores()
        self._queue: deque[_Chunk] = deque()
        self._is_prepared = False

    def run_chunks(self, chunks: Iterator[_Chunk]) -> Iterator[tuple[Any, Any]]:
        """Submit `chunks`, and yield (context, result) for each job, in order."""
        queue, input_error = self._queue, None
        while True:
            try:
                chunk = next(chunks)
            except StopIteration:
                break
            except Exception as error:  # the input iterator failed: finish the earlier jobs first
                input_error = error
                break
            if chunk.arguments:
                chunk.future = self._submit_chunk(chunk.arguments)
            queue.append(chunk)
            while queue and (queue[0].future is None or queue[0].future.done() or self._is_full()):
                yield from self._collect_oldest_chunk()
        while queue:
            yield from self._collect_oldest_chunk()
        if input_error:
            raise input_error

    def release_pool(self) -> None:
        """Keep the local process pool, if one was used, for the next call."""
        if self._is_local and self._executor:
            _release_pool(self._executor, self._worker_count)

    def cancel_jobs(self) -> None:
        """Cancel the queued futures of an external executor, or kill the local workers."""
        if not self._is_local:
            for chunk in self._queue:
                if chunk.future:
                    chunk.future.cancel()
        elif self._executor:
            self._executor.shutdown(kill_workers=True)

    def _is_full(self) -> bool:
        """Return whether the queue has reached its limit in chunks or in bytes."""
        return len(self._queue) >= CHUNKS_PER_WORKER * self._worker_count or (
            len(self._queue) > self._worker_count
            and sum(chunk.size for chunk in self._queue) > QUEUE_BYTES_PER_WORKER * self._worker_count
        )

    def _collect_oldest_chunk(self) -> Iterator[tuple[Any, Any]]:
        """Wait for the oldest queued chunk, dequeue it, and yield (context, result) for each job."""
        chunk = self._queue[0]
        try:
            results = iter(chunk.future.result() if chunk.future else ())
        except Error:  # not a job's, which is returned
            raise
        except Exception:  # one crash fails every chunk in flight, so retry each job separately
            results = iter([self._retry_in_isolation(argument) for argument in chunk.arguments])
        self._queue.popleft()
        for job in chunk.jobs:
            yield job.context, None if job.argument is None else next(results)

    def _retry_in_isolation(self, argument: Any) -> Any:
        """Rerun the task on only `argument`. Return its result, or an `ImageError` if the worker fails.

        Raises `Error` if the workers cannot run even an empty chunk.
        """
        from concurrent.futures import BrokenExecutor, wait

        if self._is_local:  # drain the pool, so that another job's crash is not attributed to this one
            wait([chunk.future for chunk in self._queue if chunk.future])
        try:
            return self._submit_chunk([argument]).result()[0]
        except Exception as error:
            try:
                self._submit_chunk([]).result()
            except Exception as pool_error:
                hint = limits.format_memory_hint() or ": check them"
                raise Error(
                    f"the workers cannot run ({pool_error!r}){hint}, or use 0 workers"
                ) from pool_error
            if isinstance(error, BrokenExecutor):
                return ImageError(
                    f"its decoder crashed, ran out of memory or took over {self._timeout_seconds} s"
                    + limits.format_memory_hint()
                )
            return ImageError(limits.find_limit_message(error) or f"its worker failed ({error!r:.200})")

    def _submit_chunk(self, arguments: list[Any]) -> _ChunkFuture:
        """Submit the task for `arguments`, and return the future. A broken local pool is replaced."""
        if self._is_local and self._executor is None:
            self._executor = _acquire_pool(self._worker_count)
        if not self._is_prepared:
            self._is_prepared = True
            self._prepare()
        call = self._task, arguments, self._timeout_seconds
        try:
            if self._is_local:
                return _submit_with_sigint_blocked(self._executor, _run_chunk, *call)
            return self._executor.submit(_run_chunk_in_child, *call)
        except Exception as error:
            if not self._is_local:
                raise Error(f"the executor takes no more work ({error!r}): check it and run again") from error
            self._executor.shutdown(kill_workers=True)
            self._executor = _start_pool(self._worker_count)
            return _submit_with_sigint_blocked(self._executor, _run_chunk, *call)


def _run_job(task: Callable[[Any], Any], argument: Any) -> Any:
    """Return `task(argument)`, or the library `Error` that it raised."""
    try:
        return task(argument)
    except Error as error:
        return error


def _run_chunk(task: Callable[[Any], Any], arguments: list[Any], timeout_seconds: int) -> list[Any]:
    """In a worker, return the result of `task` for each of `arguments`.

    A job that exceeds `timeout_seconds` kills the worker.
    """
    results = []
    try:
        for argument in arguments:
            system.set_kill_timer(timeout_seconds)
            results.append(_run_job(task, argument))
    finally:
        system.set_kill_timer(0)
    return results


def _run_chunk_in_child(task: Callable[[Any], Any], arguments: list[Any], timeout_seconds: int) -> list[Any]:
    """On an executor, run `task` for `arguments` in this thread's child process, with `timeout_seconds`.

    A crash or a timeout must not kill the executor's own worker, which may be the caller or be irreplaceable.
    """
    import multiprocessing

    if multiprocessing.current_process().daemon:  # as Dask's workers are; our child exits when orphaned
        multiprocessing.current_process().daemon = False
    if threading.current_thread() is not threading.main_thread():
        vars(_thread_state).setdefault("idle_pools", {})
    jobs = (Job(None, argument) for argument in arguments)
    return [result for _, result in WorkerPool(1, None, timeout_seconds).map_jobs(task, jobs, 0)]


# One idle pool is kept for the next call, by (pid, worker count). Calls never share a pool.
_idle_pools: dict[tuple[int, int], Any] = {}
atexit.register(_idle_pools.clear)  # loky cannot release a pool once modules are being torn down
_thread_state = threading.local()  # each thread of an executor has its own `idle_pools`, until it ends


def _acquire_pool(worker_count: int) -> Any:
    """Return this process's idle pool of `worker_count` workers, or else a new one."""
    idle_pools = getattr(_thread_state, "idle_pools", _idle_pools)
    return idle_pools.pop((os.getpid(), worker_count), None) or _start_pool(worker_count)


def _release_pool(pool: Any, worker_count: int) -> None:
    """Keep `pool` as the idle pool of `worker_count` workers, or shut it down if there already is one."""
    idle_pools = getattr(_thread_state, "idle_pools", _idle_pools)
    if idle_pools.setdefault((os.getpid(), worker_count), pool) is not pool:
        pool.shutdown(wait=False)


def _stop_idle_pools() -> None:
    """Join this process's idle pools, whose threads would make Python warn about a `fork`."""
    for pid, worker_count in list(_idle_pools):
        if pid == os.getpid() and (pool := _idle_pools.pop((pid, worker_count), None)):
            pool.shutdown()


@functools.cache
def _silence_pool_warnings() -> None:
    """Suppress, once per process, the harmless warnings that pools cause when idle and at a fork."""
    from multiprocessing import process

    # loky warns when it replaces a worker that was idle, which costs no work.
    warnings.filterwarnings("ignore", "A worker .* while some jobs", module=r"loky\.")
    # A child of a bare `os.fork` would try to join its parent's workers at exit, and print the failure.
    system.register_at_fork(
        before=_stop_idle_pools, after_in_child=lambda: vars(process)["_children"].clear()
    )


def _start_pool(worker_count: int) -> Any:
    """Start and return a loky pool of `worker_count` processes.

    They are not forked and never import `__main__`, so scripts need no guard and no LMDB state is shared.
    """
    from loky import ProcessPoolExecutor

    limits.require_descriptors(DESCRIPTORS_PER_POOL + DESCRIPTORS_PER_WORKER * worker_count)
    _silence_pool_warnings()
    # loky would count a large index's mapped pages as a leak, and replace its workers every second.
    environment = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    pool = ProcessPoolExecutor(
        worker_count,
        timeout=IDLE_TIMEOUT_SECONDS,
        initializer=_init_worker,
        initargs=(os.getpid(),),
        env=environment,
    )
    try:
        _submit_with_sigint_blocked(pool, int)  # so that the workers start while the caller gets ready
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    return pool


def _submit_with_sigint_blocked(pool: Any, *call: Any) -> Any:
    """Submit `call`, a function and its arguments, to `pool`, and return the future.

    A worker that this starts inherits the blocked SIGINT, so Ctrl-C during its imports prints no traceback.
    """
    with system.block_interrupts():
        return pool.submit(*call)


def _init_worker(parent_pid: int) -> None:
    """Set a new worker's signal handlers, discard its output, and tie its lifetime to `parent_pid`."""

    def exit_when_orphaned() -> None:
        """Exit as soon as the parent has."""
        system.wait_for_parent_exit(parent_pid)
        os._exit(0)

    system.reset_worker_signals()
    null_descriptor = os.open(os.devnull, os.O_WRONLY)  # some decoders print warnings
    os.dup2(null_descriptor, 1)
    os.dup2(null_descriptor, 2)
    threading.Thread(target=exit_when_orphaned, daemon=True).start()
    importlib.import_module("numba")  # slow, so it is done before the first task arrives
