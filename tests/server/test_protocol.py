"""Every message gets a reply, and none harms another client."""

import msgspec
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import kvplug
from kvplug.client.connections.connecting import connect
from kvplug.core import calls
from kvplug.core.faults import Faults
from kvplug.core.namespace import Identity, Registration
from kvplug.core.ranges import from_ranges, to_ranges
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.framing import MAX_MESSAGE_BYTES, framed
from kvplug.testing import MockEngine, MockRequest, ServerProcess, assert_idle, wait_until

REQUEST = MockRequest(range(32))
DIGESTS = [bytes([n]) * 32 for n in range(3)]
LAYOUT = kvplug.Layout(block_size=8, block_bytes=64, dtype="", arrangement="")
REGISTRATION = Registration(identity=Identity(name="m", revision="", hasher=""), chunk_tokens=8, groups={"kv": LAYOUT})
CALLS = [
    calls.Register(1, REGISTRATION),
    calls.Lookup(1, DIGESTS, 0, 0.1),
    calls.Reserve(1, calls.Span(DIGESTS, {"kv": [0, 2]})),
    calls.Reserve(1, calls.Span(DIGESTS, {"kv": [0]}, 3, DIGESTS[2]), DIGESTS),
    calls.Commit(1, 5),
    calls.Read(1, calls.Span(DIGESTS, {"kv": [1]}), True, 0),
    calls.Exists(1, DIGESTS, "kv", 0),
    calls.Claim(1, 1),
    calls.Release(1, 1),
    calls.Clear("m", "cpu"),
    protocol.Cancel(1),
    protocol.Offload("nobody's", "i", "e", DIGESTS, 8, [(0, 3), (None, 1)], 0),
    protocol.OffloadDone(1, [protocol.RankOffloaded(kvplug.Rank(), "no")]),
]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


def encoded(call, version=protocol.PROTOCOL_VERSION):
    return protocol.encode(protocol.WireRequest(version, 77, call))


@st.composite
def altered_calls(draw):
    """A valid call, with one value somewhere inside it replaced."""
    call = holder = msgspec.msgpack.decode(protocol.encode(draw(st.sampled_from(CALLS))))
    while True:
        place = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (isinstance(holder[place], list | dict) and holder[place] and draw(st.integers(0, 3))):
            holder[place] = draw(st.integers(0, 9) | values)
            return call
        holder = holder[place]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: type(call).__name__)
def test_calls_round_trip(call):
    assert protocol.decode_message(encoded(call), protocol.WireRequest).call == call


@settings(max_examples=400)
@given(st.binary() | values.map(protocol.encode) | altered_calls().map(encoded), st.none() | st.integers(0, 200))
def test_the_decoder_gives_a_request_or_a_protocol_error(message, cut):
    try:
        request = protocol.decode_message(message[:cut], protocol.WireRequest)
    except kvplug.ProtocolError:
        return
    assert protocol.decode_message(protocol.encode(request), protocol.WireRequest) == request


@given(st.lists(st.none() | st.integers(0, 6)))
def test_block_lists_survive_as_ranges(blocks):
    assert from_ranges(to_ranges(blocks)) == blocks


def test_ranges_are_short_and_their_expansion_is_bounded():
    assert to_ranges([None, None, *range(5, 5000), 2]) == [(None, 2), (5, 4995), (2, 1)]
    for ranges in ([(0, 2**40)], [(0, 2**40), (0, -(2**40))]):
        with pytest.raises(kvplug.InputError):
            from_ranges(ranges)


def test_the_size_limit_is_above_a_prompt_of_ten_million_tokens():
    chunks = 10**7 // 16
    load = calls.Read(1, calls.Span(DIGESTS[:1] * chunks, {group: list(range(chunks)) for group in "abcd"}))
    assert len(encoded(load)) < MAX_MESSAGE_BYTES


@pytest.fixture(scope="module")
def server():
    """A bystander holds a hit throughout."""
    config = {"tiers": [{"type": "cpu", "size": "16MiB"}], "chunk_tokens": 8}
    with ServerProcess(config) as server, kvplug.Cache(server.config) as cache:
        engine = MockEngine(cache)
        engine.save(REQUEST)
        with engine.models[0].lookup(engine.keys(REQUEST)) as hit:
            assert hit.claim()
            server.bystander = engine
            yield server
            assert hit.claim()
        assert engine.save(REQUEST) == engine.load(REQUEST) == 32
        assert_idle(cache)
        assert set(cache.status().faults) <= {"decoding a message"}


@pytest.fixture(scope="module")
def ask(server):
    with zmq.Context() as context:

        def ask(*frames, kind=zmq.DEALER):
            with context.socket(kind) as stranger:
                stranger.linger, stranger.rcvtimeo = 0, 30_000
                stranger.connect(server.address)
                stranger.send_multipart(frames)
                return protocol.decode_message(stranger.recv_multipart()[-1], protocol.WireReply)

        yield ask


@pytest.mark.parametrize("kind", [zmq.DEALER, zmq.REQ], ids=["dealer", "req"])
@pytest.mark.parametrize(
    ("frames", "message", "request_id"),
    [
        ([b""], "malformed", 0),
        ([b"\x80\x04pickle"], "malformed", 0),
        ([b"\x91" * 100_000], "malformed", 0),
        ([b"a", b"b", b"c"], "one frame", 0),
        ([encoded(CALLS[1])[:-9]], "malformed", 0),
        ([encoded(["shutdown"])], "malformed", 77),
        ([encoded(["lookup", 1, [b"short"], 0, 0])], "malformed", 77),
        ([encoded(protocol.Ping(), version=1)], "protocol version 1", 77),
        ([protocol.encode([3, {"new": "shape"}])], "protocol version 3", 0),
        ([encoded(CALLS[1])], "answers only", 77),
        ([None], "past the limit", 77),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_gets_an_error(server, ask, kind, frames, message, request_id):
    reply = ask(*[encoded(bytes(MAX_MESSAGE_BYTES)) if frame is None else frame for frame in frames], kind=kind)
    assert (message in str(reply.exception()), reply.id) == (True, request_id)
    assert server.bystander.load(REQUEST) == 32


def test_a_probe_gets_the_status_and_is_no_client(server, ask):
    status = protocol.decode(ask(encoded(calls.GetStatus()), kind=zmq.REQ).result, kvplug.Status)
    assert (status.clients, status.leases) == (1, 1)


def test_a_call_whose_answer_nobody_reads_gets_no_reply(server):
    connection, replies = connect(Address.parse(server.address), 5, Faults()), []
    connection.call(CALLS[0])
    handle = connection._handle
    connection._handle = lambda reply: (replies.append(reply.error), handle(reply))
    for call in calls.Release(1, 99), calls.Claim(1, 99), calls.CountRequest(1, 1), calls.Release(2, 99):
        connection.start(call)
    connection.call(protocol.Ping())
    connection.close()
    assert replies == [None]


def test_a_client_that_announces_too_long_a_message_is_dropped(server):
    connection = connect(Address.parse(server.address), 5, Faults())
    connection.socket.sendall(b"\xff" * 4)
    assert connection.ended.wait(30)
    connection.close()
    assert server.bystander.load(REQUEST) == 32


def test_a_client_cannot_touch_anothers_registration(server):
    connection = connect(Address.parse(server.address), 5, Faults())
    with pytest.raises(kvplug.ClosedError, match="not registered"):
        connection.call(calls.Unregister(server.bystander.models[0]._session.owner.number))
    connection.close()
    assert server.bystander.load(REQUEST) == 32


def test_altered_calls_of_a_real_client_are_all_answered(server):
    connection = connect(Address.parse(server.address), 5, Faults())
    connection.call(CALLS[0])
    replies = []
    connection._handle = replies.append

    @settings(max_examples=300)
    @given(altered_calls())
    def answered(call):
        count = len(replies)
        connection.socket.sendall(framed(encoded(call)))
        wait_until(lambda: len(replies) == count + 1)

    answered()
    connection.close()
    assert {reply.error is None for reply in replies} == {True, False}
