"""The back ends. Each is a package that implements `Backend`, and none imports another."""

from typing import Protocol

from torch import Tensor

from ..meta.call import Call, Tensors
from ..meta.device import Capabilities


class Backend(Protocol):
    def refusals(self, call: Call, device: Capabilities) -> list[str]:
        """Why this back end cannot serve the call; empty if it can. `call.precision` may still be "auto"."""

    def forward(self, call: Call, device: Capabilities, tensors: Tensors, out: Tensor, lse: Tensor | None) -> None:
        """Write attention into `out`, which is laid out like q and may be q itself, and into the contiguous `lse`.

        `call.precision` is no longer "auto". The kernel back ends get no call without queries or keys, and q, k, v
        and out reach them with a last stride of 1 and 16-byte aligned rows. Other strides may be anything, 0 too.
        """
