"""What only the commands use. Nothing else in fdcomm touches a process's signals or its logging.

The command line      flags (the table), values (one value), checks (flags together)
Each has a `run`      serve (and http), engine, complete, status, batch (batch_files, progress)
What they are made of endpoint, ends (a Server or a Client from flags), loading, logs, tuning
Their processes       child and parent (the two ends of the pipe between them), signals,
                      places (restarts), rollout (SIGHUP), directory, shared_metrics
"""

PACKAGE = __name__.rpartition(".")[0]  # "fdcomm", unless it is vendored under another name
