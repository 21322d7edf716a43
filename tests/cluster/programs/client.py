"""Runs in a pod. `get OPTIONS` makes one request, `each` several, `steady` one every 20 ms until EOF."""

import hashlib
import http.client
import json
import select
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor


def get(name, port=443, path="/", address=None, tls=True, roots="/trust/ca.crt", timeout=15):
    """Reads the roots each time, as a client that has just been restarted would."""
    connection = http.client.HTTPConnection(name)
    reply = {"status": None, "error": None}
    try:
        connection.sock = socket.create_connection((address or name, port), timeout)
        reply["address"] = connection.sock.getpeername()[0]
        if tls:
            context = ssl.create_default_context(cafile=roots)
            connection.sock = context.wrap_socket(connection.sock, server_hostname=name)
            reply["leaf"] = hashlib.sha256(connection.sock.getpeercert(binary_form=True)).hexdigest()
        connection.request("GET", path, headers={"Host": name})
        response = connection.getresponse()
        reply.update(status=response.status, body=response.read().decode())
    except (OSError, http.client.HTTPException) as error:
        reply["error"] = repr(error)
    finally:
        connection.close()
    return reply


def each(requests):
    return [get(**options) for options in requests]


def stream(requests):
    """Reads endless responses. Returns when each one ended, and how."""

    def begin(name, address, port):
        context = ssl.create_default_context(cafile="/trust/ca.crt")
        plain = socket.create_connection((address, port), 60)
        sock = context.wrap_socket(plain, server_hostname=name, suppress_ragged_eofs=False)
        sock.sendall(f"GET /stream HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
        sock.recv(4096)
        return sock

    def read(sock):
        try:
            while sock.recv(4096):
                pass
        except OSError as error:
            return time.time(), repr(error)
        return time.time(), "a clean end"

    socks = [begin(**options) for options in requests]
    print("started", flush=True)
    with ThreadPoolExecutor(len(socks)) as pool:
        return list(pool.map(read, socks))


def press(seconds, **options):
    """Statuses of a request every 20 ms, less those of the first 2 s, which spend any burst."""
    with ThreadPoolExecutor(200) as pool:
        start, calls = time.monotonic(), []
        for number in range(50 * (seconds + 2)):
            time.sleep(max(0, start + 0.02 * number - time.monotonic()))
            calls.append(pool.submit(get, **options))
    return [call.result()["status"] for call in calls[100:]]


def steady(every=0.02, **options):
    with ThreadPoolExecutor(200) as pool:
        calls = [pool.submit(get, **options)]
        calls[0].result()
        print("started", flush=True)
        start = time.monotonic()  # a fixed schedule, so that a busy machine does not thin the traffic
        while not select.select([sys.stdin], [], [], max(0, start + every * len(calls) - time.monotonic()))[
            0
        ]:
            calls.append(pool.submit(get, **options))
    return [call.result() for call in calls]


if __name__ == "__main__":
    action = {"get": get, "each": each, "stream": stream, "press": press, "steady": steady}[sys.argv[1]]
    print(json.dumps(action(**json.loads(sys.argv[2]))))
