"""An OpenAI-style endpoint over a Client.

Read `server`, `app`, `pipeline` and `reply`, in that order. `server` (or `wsgi`) speaks HTTP and
hands each request to `app`, which picks a route. An API call goes through the steps of `pipeline`,
which knows no HTTP. Its route (`completions`, `chat` or `embeddings`) reads the body and chooses a
formatter. `reply` waits for the outputs and writes them.
"""
