"""The old name of a streamed reply."""

from .reply import Reply

EventStream = Reply
