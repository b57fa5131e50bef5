"""Godwit as a contestant, from this checkout."""

import ctypes
import sys
from pathlib import Path

from timing import Burst, on_host_clock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

import godwit
from godwit import _abi
from godwit._inputs import Batch
from godwit._library import Handle, core, failure

__all__ = ["Engine", "godwit"]


class Engine:
    """Calls the C library directly, so that Python adds one foreign call and nothing else."""

    def __init__(self, model: str, device: str, dtype: str, threads: int | None = None) -> None:
        self.model = godwit.load(model, device, dtype, threads)
        owner = self.model._open_pool().model
        self._session = Handle(core.gw_session_create, core.gw_session_destroy, owner.address, None, owner=owner)

    def burst(self, id_lists: list[list[int]]) -> Burst:
        """From ids on the host until the last layer is done; only the copy of its states is left out."""
        batch, request, reason = Batch(id_lists), _abi.Request(), _abi.Reason()
        core.gw_request_init(request, ctypes.sizeof(request))
        request.inputs, request.count = batch.address, batch.count

        def call(_keep_alive: Batch = batch) -> None:
            if status := core.gw_hidden_states(self._session.address, request, None, 0, reason):
                raise failure(status, reason)

        return on_host_clock(call)
