"""Several engines as one, streams that outlive their engine, and results that outlive a restart.

`nodes` takes a Client's place, and `pool` chooses among the engines. `retry` runs a request again,
by the rules in `progress`, on the thread in `watcher`. `store` is on the engine's side.
"""

from .nodes import Nodes

__all__ = ["Nodes"]
