"""Waiting for the next change of something that changes again and again."""

from trio.lowlevel import (
    Abort,
    Task,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)


class Waiters:
    """Every run has three, and a `ParkingLot` takes much more memory for what it does besides."""

    __slots__ = ("_tasks",)

    def __init__(self) -> None:
        self._tasks: list[Task] = []

    @enable_ki_protection
    async def wait(self) -> None:
        """Return after the next `wake`."""
        self._tasks.append(task := current_task())

        def give_up(raise_cancel: object) -> Abort:
            self._tasks.remove(task)
            return Abort.SUCCEEDED

        await wait_task_rescheduled(give_up)

    @enable_ki_protection
    def wake(self) -> None:
        if tasks := self._tasks:
            self._tasks = []
            for task in tasks:
                reschedule(task)
