"""A loopback TCP relay whose connections fail on demand."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._pairs, self._orphans = [], []
        self._allowance, self.cuts = {}, 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_after(self, size, direction="down"):
        """Break the connection once this many more bytes have come, and lose the last of them."""
        self._allowance[direction] = size

    def cut(self, tell_server=True):
        pairs, self._pairs = self._pairs, []
        self.cuts += 1
        for client, server in pairs:
            self._orphans += [client, server]
            for end in (client, server) if tell_server else (client,):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for end in self._listener, *self._orphans:
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                pair = client, server = self._listener.accept()[0], socket.create_connection(self._target)
                self._pairs.append(pair)
                for route in (client, server, "up"), (server, client, "down"):
                    threading.Thread(target=self._pump, args=route, daemon=True).start()

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if direction in self._allowance:
                    self._allowance[direction] -= len(data)
                    if self._allowance[direction] < 0:
                        del self._allowance[direction]
                        return self.cut()
                sink.sendall(data)
