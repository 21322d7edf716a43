"""One end of an HTTP/2 connection, played by the h2 library."""

from collections import deque

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ResponseReceived
from h2.settings import SettingCodes

from tests.support.streams import Truncated


class H2Peer:
    def __init__(self, stream, client_side, window=None):
        self.stream = stream
        self.h2 = H2Connection(H2Configuration(client_side=client_side, validate_outbound_headers=False))
        self.seen = []
        self._events = deque()
        self.h2.initiate_connection()
        if window is not None:
            self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: window})
        self.flush()

    def flush(self):
        self.stream.send(self.h2.data_to_send())

    def request(self, host, *fields, method="GET", path="/", end=True):
        number = self.h2.get_next_available_stream_id()
        pseudo = [(":method", method), (":scheme", "https"), (":authority", host), (":path", path)]
        self.h2.send_headers(number, [*pseudo, *fields], end_stream=end)
        self.flush()
        return number

    def response(self):
        """The fields of the next one."""
        return dict(self.wait_for(ResponseReceived).headers)

    def wait_for(self, kind):
        """The next event of this kind. Those ahead of it are dropped."""
        while True:
            while self._events:
                if isinstance(event := self._events.popleft(), kind):
                    return event
            if not (data := self.stream.receive()):
                raise Truncated(f"ended with no {kind}")
            self._events.extend(received := self.h2.receive_data(data))
            self.seen += received
            self.flush()
