"""Chooses the C types if they were built and work, and otherwise their Python twins."""

import os
from typing import TYPE_CHECKING

from egress_proxy.certs.self_test import try_records
from egress_proxy.connection.io.records import Records
from egress_proxy.connection.io.socket_state import SocketState, TenantState, accept, open_socket, steer

__all__ = [
    "IN_USE",
    "PROBLEM",
    "STATE",
    "Records",
    "SocketState",
    "TenantState",
    "accept",
    "open_socket",
    "steer",
    "take_turn",
]

STATE, PROBLEM = "compiled", None
if os.environ.get("EGRESS_PROXY_PURE_PYTHON") == "1":
    STATE = "in Python: EGRESS_PROXY_PURE_PYTHON is 1"
else:
    try:
        from egress_proxy.connection.io.compiled._core import check_layout, take_turn

        if not TYPE_CHECKING:  # the Python twins stand as their types
            from egress_proxy.connection.io.compiled import _core

            try_records(_core.Records(), check_layout)
            Records, SocketState, TenantState = _core.Records, _core.SocketState, _core.TenantState
            accept, open_socket, steer = _core.accept, _core.open_socket, _core.steer
    except ModuleNotFoundError:
        STATE = "in Python: the C part was not built"
    except Exception as error:
        PROBLEM = f"the C part does not fit this Python's ssl module: {error!r}"
        STATE = f"in Python: {PROBLEM}"
IN_USE = STATE == "compiled"
