import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp8_server.engine.workers.channel import Channel


@given(st.lists(st.sampled_from([0, 1, 1000, 3_000_000]), min_size=1, max_size=5))
def test_sending_never_blocks_and_messages_of_any_size_arrive_in_order(sizes):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender, receiver, received = Channel(ours), Channel(theirs), []
        messages = [(index, bytes(size)) for index, size in enumerate(sizes)]
        for message in messages:
            sender.send(message)
        while len(received) < len(messages):
            sender.flush()
            received += receiver.receive()
    assert received == messages


def test_last_words_arrive_before_the_end_is_reported():
    ours, theirs = map(Channel, socket.socketpair())
    theirs.send("farewell")
    theirs.close()
    ours.send("too late")
    assert ours.wait() == ["farewell"]
    with pytest.raises(EOFError):
        ours.wait()
    ours.close()
