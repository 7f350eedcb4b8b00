"""A node's KV memory, as numbered blocks of so many tokens. The bytes themselves are the engine's."""

from __future__ import annotations

from ..errors import ConfigError
from ..messages import is_integer


class BlockPool:
    def __init__(self, size: int, block_size: int) -> None:
        if not (is_integer(size, 1) and is_integer(block_size, 1)):
            raise ConfigError(
                f"kv_blocks and block_size must be 1 or more, not {size!r} and {block_size!r}"
            )
        self.size = size
        self.block_size = block_size
        self.used = 0
        self._returned: list[
            int
        ] = []  # beyond these and the used ones, numbers have never been given out

    def blocks_for(self, tokens: int) -> int:
        return max(-(-tokens // self.block_size), 1)

    def take(self, count: int) -> list[int] | None:
        """All that were asked for, or none."""
        if self.used + count > self.size:
            return None
        fresh = self.used + len(self._returned)
        blocks = [self._returned.pop() for _ in range(min(count, len(self._returned)))]
        self.used += count
        return [*blocks, *range(fresh, fresh + count - len(blocks))]

    def give_back(self, blocks: list[int]) -> None:
        """Empties the list, so that no block can come back twice."""
        self.used -= len(blocks)
        self._returned += reversed(blocks)
        blocks.clear()
