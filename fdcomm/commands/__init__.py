"""What only the commands use. Nothing else in fdcomm touches a process's signals or its logging.

The command line      flags (the grammar), values (one value), checks (flags together),
                      files (those that flags name), layers
The commands          serve (and http), engine, complete, status
What they are made of endpoint, ends (a Server or a Client from flags), loading, logs, tuning
Their processes       signals; places (restarts), rollout (SIGHUP), directory;
                      child and parent (the two ends of the line between them), black_box
"""
