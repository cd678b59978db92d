import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peer import limits
from peer.errors import ProtocolError
from peer.network.framing import Decoder, encode
from peer.wire.peer_pb2 import Frame, Piece


@given(st.lists(st.binary(max_size=300), max_size=5), st.integers(1, 400))
def test_payloads_survive_any_chunk_size(payloads, chunk):
    messages = [
        m for at, payload in enumerate(payloads) for m in encode(Frame(piece=Piece(index=at)), payload, chunk)
    ]
    parcels = filter(None, map(Decoder().feed, messages))
    assert [(frame.piece.index, bytes(payload)) for frame, payload in parcels] == list(enumerate(payloads))


@given(
    st.lists(st.binary(max_size=40) | st.binary(max_size=40).map(lambda b: b + len(b).to_bytes(4, "little")))
)
def test_any_messages_give_frames_or_a_protocol_error(messages):
    decoder = Decoder()
    with contextlib.suppress(ProtocolError):
        for message in messages:
            parcel = decoder.feed(message)
            assert parcel is None or len(parcel[1]) <= sum(map(len, messages))


def test_an_oversized_payload_is_refused_before_it_arrives():
    header = Frame(more=limits.PAYLOAD_BYTES + 1).SerializeToString()
    with pytest.raises(ProtocolError, match="over the limit"):
        Decoder().feed(header + len(header).to_bytes(4, "little"))
