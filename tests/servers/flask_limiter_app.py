"""Flask-Limiter at 20 calls per 2 s. Usage: flask_limiter_app.py PORT STRATEGY"""

import sys

from flask import Flask, request
from flask_limiter import Limiter


def key() -> str:
    return request.args.get("key", "")


app: Flask = Flask(__name__)
limiter: Limiter = Limiter(key, app=app, headers_enabled=True, strategy=sys.argv[2], storage_uri="memory://")


@app.get("/")
@limiter.limit("20 per 2 seconds")
def index() -> str:
    return "ok"


app.run(host="127.0.0.1", port=int(sys.argv[1]), threaded=True)
