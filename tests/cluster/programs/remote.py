"""Runs in a pod. `ADDRESS PORT=PEM...` serves HTTPS, and answers with the names that it was called by."""

import json
import ssl
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/stream":
            self.send_response(200)
            self.end_headers()
            for _ in range(600):
                self.wfile.write(b"data: more\n\n")
                time.sleep(0.1)
            return
        seen = {"sni": getattr(self.request, "sni", None), "host": self.headers["Host"]}
        body = json.dumps({"peer": self.client_address[0]} if self.path == "/peer" else seen).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    request_queue_size = 512

    def __init__(self, address, pem):
        super().__init__(address, Handler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        context.sni_callback = lambda connection, name, _: setattr(connection, "sni", name)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def handle_error(self, *_):
        print(repr(sys.exception()), flush=True)


if __name__ == "__main__":
    for port, pem in (argument.split("=") for argument in sys.argv[2:]):
        threading.Thread(target=Server((sys.argv[1], int(port)), pem).serve_forever).start()
