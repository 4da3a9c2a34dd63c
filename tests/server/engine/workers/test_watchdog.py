import itertools

import pytest

from fp8_server.engine.workers.watchdog import Watchdog


def seconds_until_stuck(watchdog):
    return next((second for second in range(1000) if watchdog.tick()), None)


def test_on_a_gpu_silence_for_the_whole_timeout_is_a_hang_and_any_word_starts_the_count_anew():
    watchdog = Watchdog(60, None)
    assert not any(watchdog.tick() for _ in range(60))
    watchdog.hear()
    assert seconds_until_stuck(watchdog) == 60


@pytest.mark.parametrize(("share_of_a_core", "expected"), [(0, 60), (0.002, 60), (0.05, None), (16, None)])
def test_on_a_cpu_silence_is_a_hang_only_without_work(share_of_a_core, expected):
    clock = itertools.count(100, share_of_a_core)
    assert seconds_until_stuck(Watchdog(60, clock.__next__)) == expected


def test_the_timeout_counts_from_the_last_work():
    clock = itertools.chain(range(200), itertools.repeat(199))
    assert seconds_until_stuck(Watchdog(60, clock.__next__)) == 199 + 60
