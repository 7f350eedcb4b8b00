"""An OpenAI-style endpoint over a Client.

`server` and `wsgi` speak HTTP and hand each request to `app`, which picks a route. The API routes
go through `pipeline`, which knows no HTTP. Each has a short file of its own, built on `call`.
"""
