"""The executor."""

import collections
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import torch

import glasswork as gw

A = TypeVar("A")
T = TypeVar("T")

_RETRIES, _RESULTS_AHEAD_A_WORKER, _START_SECONDS = 2, 4, 600


class WorkerError(gw.GlassworkError):
    """Work could not reach a worker, or its worker died each time."""


class Ray:
    """An executor whose workers each hold one copy of the model. Use it in a `with` block.

    Args:
        workers: How many. By default one for each GPU, or else for each core.
        address: The cluster to join. By default a local one is started, unless this process has
            called `ray.init`.
        gpus: Whether each worker takes a GPU. By default they do if the cluster has any.
        threads: The cores of each worker.

    Attributes:
        workers: The number of workers.
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        address: str | None = None,
        gpus: bool | None = None,
        threads: int = 1,
    ) -> None:
        import ray

        from glasswork_ray.cluster import connected
        from glasswork_ray.worker import Worker

        for name, count in {
            "workers": 1 if workers is None else workers,
            "threads": threads,
        }.items():
            if type(count) is not int or count < 1:
                raise gw.SettingsError(f"{name} must be a whole number from 1, not {count!r}.")
        with ExitStack() as stack:
            stack.enter_context(connected(address, workers and workers * threads))
            offered = ray.cluster_resources()
            cores, cards = (int(offered.get(kind, 0)) for kind in ("CPU", "GPU"))
            gpus = cards > 0 if gpus is None else gpus
            most = min(cores // threads, cards if gpus else cores)
            self.workers = workers or most
            if not 0 < self.workers <= most:
                raise gw.SettingsError(
                    f"The cluster has {cores} cores and {cards} GPUs, too few for "
                    f"{self.workers or 1} workers with threads={threads} and gpus={gpus}."
                )
            actor: Any = ray.remote(Worker)
            actor = actor.options(
                num_cpus=threads, num_gpus=int(gpus), max_restarts=-1, max_task_retries=_RETRIES
            )
            self._actors = [actor.remote(threads, gpus) for _ in range(self.workers)]
            stack.callback(_dismiss, self._actors)
            ready = [worker.__ray_ready__.remote() for worker in self._actors]
            try:
                ray.get(ready, timeout=_START_SECONDS)
            except ray.exceptions.RayError as error:
                raise WorkerError(
                    "The workers did not start. The cluster may be busy, or lack Glasswork on a "
                    f"node. {error}"
                ) from error
            self._close = weakref.finalize(self, stack.pop_all().close)

    def close(self) -> None:
        """Stop the workers, and the cluster if this executor started it."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def map(self, function: Callable[[A], T], items: Iterable[A], /) -> Iterator[T]:
        """Give `function(item)` for each item, in order, reading only a few items ahead.

        An item whose worker dies is run again, twice at most.
        """
        import ray

        if not self._close.alive:
            raise gw.SettingsError("This executor is closed. Use it inside its `with` block.")
        shared, dtype = [ray.put(_packed(function))], torch.get_default_dtype()
        idle, busy = list(self._actors), dict[Any, Any]()
        waiting: collections.deque[Any] = collections.deque()
        try:
            for item in map(_packed, items):
                if not idle:
                    idle.append(busy.pop(ray.wait(list(busy))[0][0]))
                waiting.append(idle[-1].run.remote(shared, dtype, item))
                busy[waiting[-1]] = idle.pop()
                most = _RESULTS_AHEAD_A_WORKER * self.workers
                while waiting[0] not in busy or len(waiting) > most:
                    yield _result(waiting.popleft())
            while waiting:
                yield _result(waiting.popleft())
        finally:
            if busy and self._close.alive:  # After an error or Ctrl-C, stop what still runs.
                for abandoned in ray.wait(list(busy), num_returns=len(busy), timeout=1)[1]:
                    ray.cancel(abandoned)
                    ray.kill(busy[abandoned], no_restart=False)


def _dismiss(actors: list[Any]) -> None:
    import ray

    for actor in actors if ray.is_initialized() else ():
        ray.kill(actor)


def _packed(value: Any) -> bytes:
    from glasswork_ray.transport import pack

    try:
        return pack(value)
    except Exception as error:
        raise WorkerError(f"The model or its data cannot be sent to a worker: {error}") from error


def _result(reference: Any) -> Any:
    import ray

    from glasswork_ray.transport import unpack

    try:
        result, error = unpack(ray.get(reference))
    except ray.exceptions.RayError as died:
        raise WorkerError(
            "A piece of work failed on each worker that tried it. If they ran out of memory, use "
            f"fewer workers or a smaller batch_size. {died}"
        ) from died
    if error is not None:
        raise error
    return result
