"""The paged cache of decoder.py: one pool of pages, which the host hands to sequences as they grow."""

import math

import torch
from decoder_model import Config

SPARE_PAGE = 0  # a step always runs the whole batch, and here the rows with no sequence put their tokens


class PagedCache:
    """The tensors keep their shapes and addresses, so that one captured step serves all that is written into them.

    Args:
        batch: the sequences that can be there at once.
        longest: the tokens that one of them can have.
        pages: in the pool, for all of them together.
    """

    def __init__(
        self,
        config: Config,
        batch: int,
        longest: int,
        pages: int,
        page_size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        if longest > config.positions:
            raise ValueError(f"a sequence could reach {longest} tokens; the model has {config.positions} positions")
        self.longest, self.page_size = longest, page_size
        self.free = list(range(pages, SPARE_PAGE, -1))
        self.owned: list[list[int]] = [[] for _ in range(batch)]
        self.stored = [0] * batch

        # Slots past a sequence's length affect nothing, so no page is ever cleared.
        shape = pages + 1, page_size, config.kv_heads, config.head_dim
        self.keys = [torch.empty(shape, device=device, dtype=dtype) for _ in range(config.layers)]
        self.values = [torch.empty(shape, device=device, dtype=dtype) for _ in range(config.layers)]
        self.page_table = torch.empty(batch, math.ceil(longest / page_size), device=device, dtype=torch.int32)
        self.lengths = torch.empty(batch, device=device, dtype=torch.int32)
        frequencies = 1 / config.rope_theta ** (torch.arange(0, config.head_dim, 2, device=device) / config.head_dim)
        angles = torch.arange(longest, device=device)[:, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()
        # Without this promise, mode="reduce-overhead" captures no graph that writes to its inputs.
        for tensor in *self.keys, *self.values, self.page_table, self.lengths, self.cos, self.sin:
            torch._dynamo.mark_static_address(tensor)

    def make_room(self, counts: list[int]) -> None:
        """Set the tensors for a call that adds so many tokens to each sequence. A row with no sequence counts 0."""
        totals = [stored + count for stored, count in zip(self.stored, counts, strict=True)]
        needs = [math.ceil(total / self.page_size) - len(own) for total, own in zip(totals, self.owned, strict=True)]
        if max(totals) > self.longest:
            raise ValueError(f"a sequence would have {max(totals)} tokens; the cache takes {self.longest}")
        if sum(needs) > len(self.free):
            raise ValueError(f"the sequences need {sum(needs)} more pages; the pool has {len(self.free)} left")
        for own, need in zip(self.owned, needs, strict=True):
            own.extend(self.free.pop() for _ in range(need))
        rows, width = [own or [SPARE_PAGE] for own in self.owned], self.page_table.shape[1]
        self.page_table.copy_(torch.tensor([row + [-1] * (width - len(row)) for row in rows], dtype=torch.int32))
        self.lengths.copy_(torch.tensor(self.stored, dtype=torch.int32))  # where the new tokens go
        self.stored = totals

    def release(self, row: int) -> None:
        """End a sequence, and give its pages back."""
        self.free += self.owned[row]
        self.owned[row], self.stored[row] = [], 0
