from dist_convert.engine.pool import Queue


def test_nothing_starts_beyond_the_window():
    """This bounds what waits for a slow stream, in the driver and in Ray's object store."""
    queue = Queue(((0, task) for task in "abcd"), window=2)
    assert [queue.take(worker) for worker in range(3)] == ["a", "b", None]
    queue.finish("b")
    assert queue.take(1) is None
    queue.finish("a")
    assert [queue.take(worker) for worker in range(3)] == ["c", "d", None]


def test_worker_keeps_to_its_stage_and_then_helps_another():
    queue = Queue([(0, "a1"), (0, "a2"), (0, "a3"), (1, "b1"), (1, "b2")])
    assert [queue.take(worker) for worker in "xyyyx"] == ["a1", "b1", "b2", "a2", "a3"]
