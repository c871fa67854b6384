"""A FastAPI route that validates nothing: raw keys in, raw rows out. `python -m ... LMDB_DIRECTORY --port PORT`."""

import sys
from typing import Any

import lmdb
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response


def main(directory: str, port: int) -> None:
    app = FastAPI()
    get: Any = lmdb.open(directory, readonly=True, lock=False).begin().get

    @app.post("/lookup")
    async def lookup(request: Request) -> Response:
        return Response(b"".join(map(get, np.frombuffer(await request.body(), "V8").tolist())))

    uvicorn.run(app, host="127.0.0.1", port=port, access_log=False, log_level="warning")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[-1]))
