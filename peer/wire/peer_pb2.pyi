from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JOINING: _ClassVar[Role]
    TRAINING: _ClassVar[Role]
    DONE: _ClassVar[Role]
JOINING: Role
TRAINING: Role
DONE: Role

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class ProbeRequest(_message.Message):
    __slots__ = ("padding", "reply_padding", "describe", "dial_back")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    REPLY_PADDING_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    DIAL_BACK_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    reply_padding: int
    describe: bool
    dial_back: str
    def __init__(self, padding: _Optional[bytes] = ..., reply_padding: _Optional[int] = ..., describe: bool = ..., dial_back: _Optional[str] = ...) -> None: ...

class ProbeReply(_message.Message):
    __slots__ = ("padding", "hello", "dialled_back", "dial_back_failure")
    PADDING_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    DIALLED_BACK_FIELD_NUMBER: _ClassVar[int]
    DIAL_BACK_FAILURE_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    hello: Hello
    dialled_back: str
    dial_back_failure: str
    def __init__(self, padding: _Optional[bytes] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., dialled_back: _Optional[str] = ..., dial_back_failure: _Optional[str] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("more", "hello", "welcome", "goodbye", "heartbeat", "records", "standing", "piece", "greeting", "half", "edge_gone", "state_request", "state_chunk", "epoch", "fence", "fence_seen", "share", "algorithm_standing", "algorithm_piece")
    MORE_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    HALF_FIELD_NUMBER: _ClassVar[int]
    EDGE_GONE_FIELD_NUMBER: _ClassVar[int]
    STATE_REQUEST_FIELD_NUMBER: _ClassVar[int]
    STATE_CHUNK_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    FENCE_FIELD_NUMBER: _ClassVar[int]
    FENCE_SEEN_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_STANDING_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_PIECE_FIELD_NUMBER: _ClassVar[int]
    more: int
    hello: Hello
    welcome: Welcome
    goodbye: Goodbye
    heartbeat: Heartbeat
    records: Records
    standing: Standing
    piece: Piece
    greeting: Greeting
    half: Half
    edge_gone: EdgeGone
    state_request: StateRequest
    state_chunk: StateChunk
    epoch: Epoch
    fence: Fence
    fence_seen: FenceSeen
    share: Share
    algorithm_standing: Standing
    algorithm_piece: Piece
    def __init__(self, more: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., records: _Optional[_Union[Records, _Mapping]] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., greeting: _Optional[_Union[Greeting, _Mapping]] = ..., half: _Optional[_Union[Half, _Mapping]] = ..., edge_gone: _Optional[_Union[EdgeGone, _Mapping]] = ..., state_request: _Optional[_Union[StateRequest, _Mapping]] = ..., state_chunk: _Optional[_Union[StateChunk, _Mapping]] = ..., epoch: _Optional[_Union[Epoch, _Mapping]] = ..., fence: _Optional[_Union[Fence, _Mapping]] = ..., fence_seen: _Optional[_Union[FenceSeen, _Mapping]] = ..., share: _Optional[_Union[Share, _Mapping]] = ..., algorithm_standing: _Optional[_Union[Standing, _Mapping]] = ..., algorithm_piece: _Optional[_Union[Piece, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "token", "id", "name", "run", "algorithm", "manifest", "dialled")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    DIALLED_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    token: int
    id: int
    name: str
    run: str
    algorithm: str
    manifest: bytes
    dialled: str
    def __init__(self, protocol: _Optional[int] = ..., token: _Optional[int] = ..., id: _Optional[int] = ..., name: _Optional[str] = ..., run: _Optional[str] = ..., algorithm: _Optional[str] = ..., manifest: _Optional[bytes] = ..., dialled: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("answer", "id", "reason")
    class Answer(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ACCEPTED: _ClassVar[Welcome.Answer]
        REDUNDANT: _ClassVar[Welcome.Answer]
        LATER: _ClassVar[Welcome.Answer]
        REFUSED: _ClassVar[Welcome.Answer]
        NAME_TAKEN: _ClassVar[Welcome.Answer]
    ACCEPTED: Welcome.Answer
    REDUNDANT: Welcome.Answer
    LATER: Welcome.Answer
    REFUSED: Welcome.Answer
    NAME_TAKEN: Welcome.Answer
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    answer: Welcome.Answer
    id: int
    reason: str
    def __init__(self, answer: _Optional[_Union[Welcome.Answer, str]] = ..., id: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("leaving",)
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    leaving: bool
    def __init__(self, leaving: bool = ...) -> None: ...

class Count(_message.Message):
    __slots__ = ("step", "total")
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    step: float
    total: float
    def __init__(self, step: _Optional[float] = ..., total: _Optional[float] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("id", "version", "name", "addresses", "links", "chosen", "role", "origin", "weight", "reached", "stopped", "aside", "mixing")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    ASIDE_FIELD_NUMBER: _ClassVar[int]
    MIXING_FIELD_NUMBER: _ClassVar[int]
    id: int
    version: int
    name: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    links: _containers.RepeatedScalarFieldContainer[int]
    chosen: _containers.RepeatedScalarFieldContainer[int]
    role: Role
    origin: bytes
    weight: float
    reached: Count
    stopped: bool
    aside: bool
    mixing: bool
    def __init__(self, id: _Optional[int] = ..., version: _Optional[int] = ..., name: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., links: _Optional[_Iterable[int]] = ..., chosen: _Optional[_Iterable[int]] = ..., role: _Optional[_Union[Role, str]] = ..., origin: _Optional[bytes] = ..., weight: _Optional[float] = ..., reached: _Optional[_Union[Count, _Mapping]] = ..., stopped: bool = ..., aside: bool = ..., mixing: bool = ...) -> None: ...

class Records(_message.Message):
    __slots__ = ("records",)
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    records: _containers.RepeatedCompositeFieldContainer[Record]
    def __init__(self, records: _Optional[_Iterable[_Union[Record, _Mapping]]] = ...) -> None: ...

class Pulse(_message.Message):
    __slots__ = ("id", "beat", "step", "bytes_sent", "bytes_received", "exchanges", "metrics", "own_steps", "disagreement", "links")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    BEAT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    OWN_STEPS_FIELD_NUMBER: _ClassVar[int]
    DISAGREEMENT_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    id: int
    beat: int
    step: int
    bytes_sent: int
    bytes_received: int
    exchanges: int
    metrics: _containers.ScalarMap[str, float]
    own_steps: int
    disagreement: float
    links: _containers.RepeatedCompositeFieldContainer[LinkPulse]
    def __init__(self, id: _Optional[int] = ..., beat: _Optional[int] = ..., step: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., bytes_received: _Optional[int] = ..., exchanges: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., own_steps: _Optional[int] = ..., disagreement: _Optional[float] = ..., links: _Optional[_Iterable[_Union[LinkPulse, _Mapping]]] = ...) -> None: ...

class LinkPulse(_message.Message):
    __slots__ = ("remote", "bytes_sent", "bytes_received", "round_trip")
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_FIELD_NUMBER: _ClassVar[int]
    remote: int
    bytes_sent: int
    bytes_received: int
    round_trip: float
    def __init__(self, remote: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., bytes_received: _Optional[int] = ..., round_trip: _Optional[float] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("sent_at", "echo", "digest", "pulses")
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PULSES_FIELD_NUMBER: _ClassVar[int]
    sent_at: float
    echo: float
    digest: int
    pulses: _containers.RepeatedCompositeFieldContainer[Pulse]
    def __init__(self, sent_at: _Optional[float] = ..., echo: _Optional[float] = ..., digest: _Optional[int] = ..., pulses: _Optional[_Iterable[_Union[Pulse, _Mapping]]] = ...) -> None: ...

class Attempt(_message.Message):
    __slots__ = ("number", "members", "names", "edges", "mark", "pieces", "signature", "description", "last", "past", "after")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    MARK_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    PAST_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    number: int
    members: _containers.RepeatedScalarFieldContainer[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    edges: _containers.RepeatedScalarFieldContainer[int]
    mark: int
    pieces: int
    signature: bytes
    description: str
    last: bool
    past: _containers.RepeatedScalarFieldContainer[int]
    after: int
    def __init__(self, number: _Optional[int] = ..., members: _Optional[_Iterable[int]] = ..., names: _Optional[_Iterable[str]] = ..., edges: _Optional[_Iterable[int]] = ..., mark: _Optional[int] = ..., pieces: _Optional[int] = ..., signature: _Optional[bytes] = ..., description: _Optional[str] = ..., last: bool = ..., past: _Optional[_Iterable[int]] = ..., after: _Optional[int] = ...) -> None: ...

class Note(_message.Message):
    __slots__ = ("version", "count", "peak")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PEAK_FIELD_NUMBER: _ClassVar[int]
    version: bytes
    count: Count
    peak: float
    def __init__(self, version: _Optional[bytes] = ..., count: _Optional[_Union[Count, _Mapping]] = ..., peak: _Optional[float] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ("round", "attempt", "failure")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    round: int
    attempt: int
    failure: str
    def __init__(self, round: _Optional[int] = ..., attempt: _Optional[int] = ..., failure: _Optional[str] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("round", "attempt", "outcome")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    round: int
    attempt: Attempt
    outcome: Outcome
    def __init__(self, round: _Optional[int] = ..., attempt: _Optional[_Union[Attempt, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("attempt", "index", "final", "kind", "weight", "absent")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    index: int
    final: bool
    kind: int
    weight: float
    absent: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempt: _Optional[int] = ..., index: _Optional[int] = ..., final: bool = ..., kind: _Optional[int] = ..., weight: _Optional[float] = ..., absent: _Optional[_Iterable[int]] = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("origin", "count", "speed", "peak", "sketch", "newcomer", "restless", "begun")
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    PEAK_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    NEWCOMER_FIELD_NUMBER: _ClassVar[int]
    RESTLESS_FIELD_NUMBER: _ClassVar[int]
    BEGUN_FIELD_NUMBER: _ClassVar[int]
    origin: bytes
    count: Count
    speed: float
    peak: float
    sketch: _containers.RepeatedScalarFieldContainer[bytes]
    newcomer: bool
    restless: bool
    begun: bool
    def __init__(self, origin: _Optional[bytes] = ..., count: _Optional[_Union[Count, _Mapping]] = ..., speed: _Optional[float] = ..., peak: _Optional[float] = ..., sketch: _Optional[_Iterable[bytes]] = ..., newcomer: bool = ..., restless: bool = ..., begun: bool = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("generation", "summary")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    generation: int
    summary: Summary
    def __init__(self, generation: _Optional[int] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...

class Half(_message.Message):
    __slots__ = ("generation", "number", "void", "last", "held", "rest", "count", "speed", "peak", "damping", "open_exchanges", "reference_check", "next_codec", "next_size", "answers")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VOID_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    REST_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    PEAK_FIELD_NUMBER: _ClassVar[int]
    DAMPING_FIELD_NUMBER: _ClassVar[int]
    OPEN_EXCHANGES_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_CHECK_FIELD_NUMBER: _ClassVar[int]
    NEXT_CODEC_FIELD_NUMBER: _ClassVar[int]
    NEXT_SIZE_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    number: int
    void: bool
    last: bool
    held: float
    rest: float
    count: Count
    speed: float
    peak: float
    damping: float
    open_exchanges: int
    reference_check: int
    next_codec: str
    next_size: int
    answers: bool
    def __init__(self, generation: _Optional[int] = ..., number: _Optional[int] = ..., void: bool = ..., last: bool = ..., held: _Optional[float] = ..., rest: _Optional[float] = ..., count: _Optional[_Union[Count, _Mapping]] = ..., speed: _Optional[float] = ..., peak: _Optional[float] = ..., damping: _Optional[float] = ..., open_exchanges: _Optional[int] = ..., reference_check: _Optional[int] = ..., next_codec: _Optional[str] = ..., next_size: _Optional[int] = ..., answers: bool = ...) -> None: ...

class EdgeGone(_message.Message):
    __slots__ = ("generation",)
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    def __init__(self, generation: _Optional[int] = ...) -> None: ...

class StateRequest(_message.Message):
    __slots__ = ("transfer", "received")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    received: bool
    def __init__(self, transfer: _Optional[int] = ..., received: bool = ...) -> None: ...

class StateChunk(_message.Message):
    __slots__ = ("transfer", "size", "end", "failed")
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    transfer: int
    size: int
    end: Summary
    failed: bool
    def __init__(self, transfer: _Optional[int] = ..., size: _Optional[int] = ..., end: _Optional[_Union[Summary, _Mapping]] = ..., failed: bool = ...) -> None: ...

class Epoch(_message.Message):
    __slots__ = ("counter", "members", "names", "fallback", "edges")
    COUNTER_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    counter: int
    members: _containers.RepeatedScalarFieldContainer[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    fallback: bool
    edges: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, counter: _Optional[int] = ..., members: _Optional[_Iterable[int]] = ..., names: _Optional[_Iterable[str]] = ..., fallback: bool = ..., edges: _Optional[_Iterable[int]] = ...) -> None: ...

class Fence(_message.Message):
    __slots__ = ("rank", "paused_in", "confirm")
    RANK_FIELD_NUMBER: _ClassVar[int]
    PAUSED_IN_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    rank: _containers.RepeatedScalarFieldContainer[int]
    paused_in: int
    confirm: bool
    def __init__(self, rank: _Optional[_Iterable[int]] = ..., paused_in: _Optional[int] = ..., confirm: bool = ...) -> None: ...

class FenceSeen(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Share(_message.Message):
    __slots__ = ("epoch", "counter", "number", "pieces", "signature", "count", "speed", "peak")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    COUNTER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    PEAK_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    counter: int
    number: int
    pieces: int
    signature: bytes
    count: Count
    speed: float
    peak: float
    def __init__(self, epoch: _Optional[int] = ..., counter: _Optional[int] = ..., number: _Optional[int] = ..., pieces: _Optional[int] = ..., signature: _Optional[bytes] = ..., count: _Optional[_Union[Count, _Mapping]] = ..., speed: _Optional[float] = ..., peak: _Optional[float] = ...) -> None: ...
