import itertools
import threading

from ioi_lightning.runtime import parallel


def test_results_are_ordered_and_the_input_is_consumed_lazily(monkeypatch):
    monkeypatch.setattr(parallel, "count_cores", lambda: 2)
    inputs = iter(range(1000))
    results = parallel.parallel_map(lambda number: number**2, inputs)
    assert list(itertools.islice(results, 3)) == [0, 1, 4]
    assert next(inputs) <= 3 + 2 * 2


def test_nested_calls_stay_on_the_worker_thread(monkeypatch):
    monkeypatch.setattr(parallel, "count_cores", lambda: 2)

    def collect_thread_ids(_):
        return {threading.get_ident(), *parallel.parallel_map(lambda _: threading.get_ident(), range(8))}

    for thread_ids in parallel.parallel_map(collect_thread_ids, range(4)):
        assert len(thread_ids) == 1
        assert threading.get_ident() not in thread_ids
