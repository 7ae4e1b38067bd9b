"""The back ends. Each is a package that implements `Backend`, and none imports another."""

from typing import Protocol

from torch import Tensor

from ..meta.backward import BackwardCall, Results
from ..meta.cache import CacheCall, CacheTensors
from ..meta.call import Call, Tensors
from ..meta.device import Capabilities
from ..meta.outputs import Gradients
from ..meta.rotary import Rotary, RotaryTensors
from ..meta.staging import Form, Sources, Staging


class Backend(Protocol):
    def refusals(self, call: Call, device: Capabilities) -> list[str]:
        """Why this back end cannot serve the call; empty if it can. `call.precision` may still be "auto"."""

    def forward(
        self,
        call: Call,
        device: Capabilities,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor | None,
        remainder: Tensor | None = None,
    ) -> None:
        """Write attention into `out`, which is laid out like q and may be q itself, and into the contiguous `lse`.

        `remainder` comes only with `lse`, and is laid out like it. `Results` says what it holds.

        `call.precision` is no longer "auto". The kernel back ends get no call without queries or keys, and may rely
        on this much:

        - q, k, v and out have a last stride of 1 and 16-byte aligned rows. Other strides may be anything, 0 too.
          What follows a row's last channel is not theirs to use or to write.
        - Lengths are contiguous int32, but may hold any value.
        - Slopes are fp32 (B, H), with any strides. Sinks (H,) and descales (B, Hkv) are contiguous fp32.
        - The mask is 4-D, with size 1 wherever it broadcasts, and any strides and alignment.
        - A staged form has the call's batch. Its data is (B, heads, ...) in either layout, 16-byte aligned, with any
          first two strides and contiguous beyond them. Its other tensors are contiguous and 16-byte aligned.
        """

    def backward_refusals(self, call: BackwardCall, device: Capabilities) -> list[str]:
        """Why this back end cannot give the gradients; empty if it can."""

    def backward(
        self, call: BackwardCall, device: Capabilities, tensors: Tensors, results: Results, gradients: Gradients
    ) -> None:
        """Write the gradients. The kernel back ends get no empty tensor, `tensors` as in `forward`, and this much:

        - out and grad_out are as q is. lse, remainder and grad_lse are contiguous fp32.
        - There is always a place for the gradients of q, k and v, laid out like them, with aligned rows that do not
          overlap. Every row is to be written. Those outside the sequences, or that see no key, are zero.
        - `gradients.attn_mask`, if wanted, is contiguous fp32 zeros, in the shape of the user's mask made 4-D. So it
          has size 1 only where that has, and not where `tensors.attn_mask` stands for a stride of 0.
        - `gradients.sinks`, if wanted, is laid out like lse, and is to get each row's delta. That is -dlse in the rows
          outside the sequences, whose grad_out may be NaN, as may both gradients of a row whose lse is -inf.
        """

    def staging_refusals(self, staging: Staging, device: Capabilities) -> list[str]:
        """Why this back end cannot make the form; empty if it can."""

    def stage(self, staging: Staging, device: Capabilities, sources: Sources, form: Form) -> None:
        """Write every element of the contiguous `form`. The kernel back ends get no empty tensor."""

    def cache_refusals(self, call: CacheCall, device: Capabilities) -> list[str]:
        """Why this back end cannot serve the call on a cache; empty if it can."""

    def use_cache(
        self, call: CacheCall, device: Capabilities, tensors: CacheTensors, out: Tensor | None, lse: Tensor | None
    ) -> None:
        """Store whichever of k and v is given. Then, if there is an `out`, write attention into it and into `lse`.

        New keys count towards the lengths even where `tensors` lacks them: an earlier step has stored them.

        The kernel back ends get no call in which the batch, the heads or the capacity is 0, and no `out`, k or v that
        is empty. They may rely on this much:

        - q, qv, k, v and out are as `forward` has q and out. `lse` is contiguous.
        - The caches are the user's own, with any strides. The CUDA back end gets them only with aligned rows.
        - Lengths, `cache_batch_idx` and the page table are int32 with a last stride of 1, but may hold any value.
          With a rotary, `rotary_seqlens` is given.
        - cos and sin share one of `limits.TABLE_DTYPES`, and have a last stride of 1 and any alignment.
        - Slopes (B, H) and descales (B, Hkv) are fp32 with any strides. Sinks are contiguous fp32.
        """

    def rotary_refusals(self, rotary: Rotary, device: Capabilities) -> list[str]:
        """Why this back end cannot apply the rotary; empty if it can."""

    def turn(self, rotary: Rotary, device: Capabilities, tensors: RotaryTensors, out: Tensor) -> None:
        """Write every element of `out`. The kernel back ends get no empty x, and tensors as in `use_cache`."""
