from memtrade_producer import pacing
from memtrade_protocol.models.common import MAX_WAIT_SECONDS


def test_retries_slow_down_to_the_heartbeat_interval_and_are_spread_out():
    assert 0.25 <= pacing.retry_seconds(1, 5) <= 0.5
    assert 1 <= pacing.retry_seconds(3, 5) <= 2
    pauses = {pacing.retry_seconds(10**6, 5) for _ in range(20)}
    assert len(pauses) > 1
    assert all(2.5 <= pause <= 5 for pause in pauses)


def test_polls_lengthen_with_the_interval_within_what_the_broker_allows():
    assert pacing.poll_seconds(5) < pacing.poll_seconds(10) < pacing.poll_seconds(3600)
    assert pacing.poll_seconds(3600) < MAX_WAIT_SECONDS
