"""A worker extension of vLLM's, for an engine of several ranks.

An exception in one of its workers leaves the other ranks' replies unread. They are then taken for
the replies to later calls, which fails those or ends the engine. So each rank first tries an
adapter here, where a refusal is an ordinary reply.
"""

from typing import Any

_UNUSED_ID = 2**31 - 1  # vLLM counts its own from 1


class AdapterTrial:
    def warmgate_try_adapter(self: Any, path: str) -> str:
        """Returns why it cannot be loaded, if it cannot."""
        from vllm.lora.request import LoRARequest

        try:
            try:
                self.add_lora(LoRARequest("trial", _UNUSED_ID, path))
            finally:
                self.remove_lora(_UNUSED_ID)
        except Exception as error:
            return str(error) or repr(error)
        return ""
