"""What the pool does with the tasks that it is given."""

import threading
from contextlib import closing
from functools import partial
from operator import add

from tokassets.compute.pool import LocalPool


class Watched(int):
    """A number that notes each thread that pickles it."""

    def __reduce__(self):
        self.threads.append(threading.current_thread())
        return int, (int(self),)


def test_tasks_and_items_are_pickled_by_the_caller_and_a_task_only_once():
    shared, item = Watched(10), Watched(1)
    shared.threads, item.threads = [], []
    with closing(LocalPool(2)) as pool:
        assert pool.map(partial(add, shared), [item] * 6) == [11] * 6
    assert shared.threads == [threading.current_thread()]
    assert set(item.threads) == {threading.current_thread()}
