"""guidellm's command, without the race by which its report leaves out the last requests.

In 0.8 it stops reading its workers' updates if a poll times out just as the last request ends,
though updates are still queued. Here it reads on until it has seen every request that ended.
"""

from guidellm.__main__ import cli
from guidellm.scheduler import WorkerProcessGroup

some_updates = WorkerProcessGroup.request_updates


async def all_updates(group):
    ended = 0
    while True:
        async for response, request, info, state in some_updates(group):
            ended = max(ended, state.processed_requests)
            yield response, request, info, state
        if ended == group.state.update_state().state.processed_requests:
            return


if __name__ == "__main__":  # its workers import this module again
    WorkerProcessGroup.request_updates = all_updates
    cli()
