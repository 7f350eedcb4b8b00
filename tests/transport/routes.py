"""The engine's result sockets, for tests that have none."""

from fdcomm.transport import wire


class NoSockets:
    """A subclass says what a send does."""

    links_can_break = True

    def has_descriptors(self):
        return True

    def open(self, name, reply_to):
        pass

    def close(self, name):
        pass

    def is_connected(self, name):
        return self.send(name, wire.ping(name))

    def cannot_connect(self, name, failing_for):
        return False
