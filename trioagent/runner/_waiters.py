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
        task = current_task()
        task.custom_sleep_data = self  # Trio clears it when the task is woken, or cancelled.
        self._tasks.append(task)
        try:
            await wait_task_rescheduled(_give_up)
        except BaseException:
            if task in self._tasks:
                self._tasks.remove(task)
            raise

    @enable_ki_protection
    def wake(self) -> None:
        if tasks := self._tasks:
            self._tasks = []
            for task in tasks:
                if task.custom_sleep_data is self:
                    reschedule(task)


def _give_up(raise_cancel: object) -> Abort:
    return Abort.SUCCEEDED
