"""The split's own bounds."""

from ..limits import MIB

# Defaults of arguments and flags
KV_BLOCKS = 65536  # in a node's pool: with the next, 128 requests of 32,768 tokens
BLOCK_SIZE = 64  # tokens
KV_WAIT = 30.0  # seconds a request may wait for blocks, at each node
HANDOFF_TIMEOUT = 120.0  # seconds from the grant of blocks to the state's arrival

CHUNK_BYTES = MIB  # of a buffer in one packet, so that transfers interleave
WINDOW_BYTES = 16 * CHUNK_BYTES  # unacknowledged on one link
WINDOW_PACKETS = 1024  # likewise
# Transfers of over a chunk that take turns on a link. If all did, all would finish last.
LARGE_AT_ONCE = 4
UNFINISHED_SENDS = 65536  # in one connector
REMEMBERED_LINKS = 4096  # senders whose place a connector keeps
SPARE_BLOCKS = 2  # reserved for a reply that has no max_tokens; it takes more as it grows
