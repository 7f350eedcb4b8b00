"""The engine's result sockets, for tests that have none."""

from fdcomm.transport import wire


class NoSockets:
    """A subclass says what `route` does."""

    links_can_break = True

    def push(self, name, frames):
        return self.route(name, frames)

    def is_connected(self, name):
        return self.route(name, [wire.ping(name)])

    def has_room(self):
        return True

    def cannot_connect_back(self, name, failing_for):
        return False

    def connect_back(self, name, reply_to):
        pass

    def disconnect(self, name):
        pass

    def tidy(self):
        pass
