"""An NBD client that sends exactly what it is told, in exactly the pieces that it is told."""

import socket
import struct

from tests.support.commands import DEADLINE_SECONDS

READ, WRITE, DISCONNECT, FLUSH, TRIM, WRITE_ZEROES = 0, 1, 2, 3, 4, 6
EXPORT_NAME, ABORT, LIST, INFO, GO = 1, 2, 3, 6, 7
ACK, UNSUPPORTED, INVALID, TOO_BIG = 1, 2**31 + 1, 2**31 + 3, 2**31 + 9
FIXED_NEWSTYLE_NO_ZEROES = 3
DEFAULT_EXPORT = bytes(6)


def request(command, cookie=0, offset=0, length=0, data=b"", flags=0):
    header = struct.pack(">IHHQQI", 0x25609513, flags, command, cookie, offset, length or len(data))
    return header + data


class RawClient(socket.socket):
    def __init__(self, path):
        super().__init__(socket.AF_UNIX)
        self.settimeout(DEADLINE_SECONDS)
        self.connect(str(path))

    def receive(self, length):
        """Less only if the server hung up."""
        received = b""
        while len(received) < length and (part := self.recv(length - len(received))):
            received += part
        return received

    def greet(self, flags=FIXED_NEWSTYLE_NO_ZEROES):
        assert self.receive(18) == b"NBDMAGICIHAVEOPT\0\3"
        self.sendall(struct.pack(">I", flags))
        return self

    def option(self, option, data=b""):
        """The type of the final reply."""
        self.sendall(b"IHAVEOPT" + struct.pack(">II", option, len(data)) + data)
        while True:
            magic, answered, kind, length = struct.unpack(">QIII", self.receive(20))
            assert (magic, answered) == (0x3E889045565A9, option)
            self.receive(length)
            if kind == ACK or kind >= 2**31:
                return kind

    def go(self):
        assert self.greet().option(GO, DEFAULT_EXPORT) == ACK
        return self

    def replies(self, data_lengths):
        """Takes each cookie's length of data, and gives each cookie's data or error number."""
        found = {}
        for _ in data_lengths:
            magic, error, cookie = struct.unpack(">IIQ", self.receive(16))
            assert magic == 0x67446698
            found[cookie] = error or self.receive(data_lengths[cookie])
        return found

    def is_dropped(self):
        try:
            return self.recv(1) == b""
        except ConnectionResetError:
            return True
