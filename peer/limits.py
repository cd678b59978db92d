"""The most that a peer accepts from another. Each is far above real use."""

MIB = 1 << 20

CHUNK_BYTES = MIB  # tensors travel in messages of this size
MESSAGE_BYTES = 16 * MIB
PAYLOAD_BYTES = 64 * MIB  # one fragment, put together from its chunks
MANIFEST_BYTES = 32 * MIB  # about 300,000 tensors
MEMBERS = 10_000
LINKS = 256
METRICS = 32
