"""A Flask site with the endpoint mounted under /llm, and a view of its own that calls the engine.

    python -m fdcomm engine --bind ipc://~/.fdcomm-engine
    export ENGINE=ipc://~/.fdcomm-engine
    gunicorn --preload --workers 2 --threads 8 --chdir docs/examples flask_site:app
    curl -N localhost:8000/llm/v1/completions -d '{"prompt": "The", "stream": true}'
    curl 'localhost:8000/suggest?text=The'

With --preload this module runs once, before the fork. Each worker connects when it first uses the
Client. A stream holds one of gunicorn's threads until it ends, or with `-k gevent` one greenlet.
/llm serves only local callers, unless FDCOMM_API_KEY is set.
"""

import os

import flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware

import fdcomm

client = fdcomm.Client(os.environ["ENGINE"])
endpoint = fdcomm.WsgiApp(fdcomm.Pipeline(client))

app = flask.Flask(__name__)
app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/llm": endpoint})


@app.get("/suggest")
def suggest():
    outputs = client.generate(flask.request.args["text"], max_tokens=8)
    return {"suggestion": "".join(output.text for output in outputs), "worker": os.getpid()}


@app.errorhandler(fdcomm.Error)
def engine_failed(error):
    if isinstance(error, fdcomm.InvalidRequest):
        return {"error": str(error)}, 400
    # Any other message may hold the engine's secrets, or another caller's prompt.
    app.logger.error("the engine failed", exc_info=error)
    return {"error": type(error).__name__}, 503
