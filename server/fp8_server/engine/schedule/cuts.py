"""Where a sequence may be cut into chunks, if its results must be the same bits however it is cut.

Kernels for prompts and those for single tokens sum in different orders, so a token's place alone decides which it
meets. For the same reason, only a prompt's own pages serve other prompts.
"""

from typing import NamedTuple

from fp8.ops.attention.kv_cache import PAGE_SIZE
from fp8.ops.recurrent.state import CHUNK
from fp8_server.engine.schedule.sequence import Sequence


class Cuts(NamedTuple):
    multiple: int = CHUNK  # Recurrent layers work on chunks that begin at such positions.
    longest: int | None = None

    def runnable(self, sequence: Sequence) -> int:
        """The most tokens that its next chunk may have."""
        left = sequence.prompt_length - sequence.cached
        if left <= 1:
            return 1  # A reply is recomputed as it was made.
        if sequence.prompt_length % PAGE_SIZE == 1:
            left -= 1  # After a cached prefix its last token would be left alone, so it always is.
        return min(left, self.longest or left)

    def shorten(self, sequence: Sequence, wished: int, most: int) -> int:
        """To about `wished` tokens, or to none if even `most` are too few."""
        first = self.multiple - sequence.cached % self.multiple
        return 0 if most < first else first + max(wished - first, 0) // self.multiple * self.multiple


# A CPU's sums depend on every size, so there each page of a prompt runs alone.
PAGE_BY_PAGE = Cuts(PAGE_SIZE, PAGE_SIZE)
