"""Stands in for huggingface-inference-toolkit's web service, which is not on PyPI. Its argument is the model's folder.

Like that service, it needs an old transformers and Starlette, and builds the folder's handler as the server starts.
"""

import importlib.util
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route
from transformers.file_utils import is_tf_available  # noqa: F401  # gone in transformers 5


async def start():
    folder = sys.argv[1]
    sys.path.insert(0, folder)
    spec = importlib.util.spec_from_file_location("handler", f"{folder}/handler.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    app.state.handler = module.EndpointHandler(folder)


async def answer(request):
    try:
        return JSONResponse(await run_in_threadpool(app.state.handler, await request.json()))
    except Exception as error:
        return JSONResponse({"error": str(error)}, status_code=400)


app = Starlette(routes=[Route("/", answer, methods=["POST"])], on_startup=[start])
uvicorn.run(app, host="127.0.0.1", port=0)
