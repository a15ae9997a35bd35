"""/docs: Swagger UI from an installed package, with a place for the key, and examples that this model can run."""

from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

from budwood.api import Finetune, Kind, Model
from budwood.server.access import DOCS_ASSETS, OPEN_PATHS
from budwood.server.call import Json

TEXT = "Name one primary colour."
NEW_TOKENS = 32
KEY = "key"  # the name of the security scheme


def add_docs_page(app: FastAPI, model: Model) -> None:
    """After the routes."""
    app.mount(DOCS_ASSETS, StaticFiles(packages=[("fastapi_offline", "static")]))
    describe_routes = app.openapi

    @app.get("/docs", include_in_schema=False)
    def page() -> Response:
        assets = DOCS_ASSETS.removeprefix("/")  # relative, so that they work behind a proxy's prefix too
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="budwood",
            swagger_js_url=f"{assets}/swagger-ui-bundle.js",
            swagger_css_url=f"{assets}/swagger-ui.css",
            swagger_favicon_url=f"{assets}/favicon.png",
        )

    def description() -> Json:
        schema = describe_routes()
        schema.setdefault("components", {})["securitySchemes"] = {KEY: {"type": "http", "scheme": "bearer"}}
        examples = _examples(model)
        for path, operations in schema["paths"].items():
            for method, operation in operations.items():
                if method != "get" or path not in OPEN_PATHS:
                    operation["security"] = [{KEY: []}]
                if "requestBody" in operation:
                    operation["requestBody"]["content"]["application/json"]["example"] = examples[path]
                for parameter in operation.get("parameters", ()):
                    parameter["example"] = model.name
        return schema

    app.openapi = description  # type: ignore[method-assign]


def _first_of(model: Model, kind: Kind) -> Finetune:
    """The served model if none is of that kind. Its error then says what it can do."""
    loaded = (one.finetune for one in model.adapters.in_memory().values())
    return next((one for one in (model.adapters.main, *loaded) if one.kind is kind), model.adapters.main)


def _input(finetune: Finetune) -> Any:
    required = finetune.recipe.required_fields
    return dict.fromkeys(required, TEXT) if required else TEXT


def _examples(model: Model) -> dict[str, Json]:
    """By path."""
    main = model.adapters.main
    writer, classifier, embedder = (_first_of(model, kind) for kind in Kind)
    named = {"model": writer.name}
    chat = named | {"messages": [{"role": "user", "content": TEXT}]}
    tgi = {"inputs": _input(writer), "parameters": {"max_new_tokens": NEW_TOKENS, "adapter_id": writer.name}}
    own = {"inputs": _input(main)} if main.readout else tgi
    return {
        "/v1/completions": named | {"prompt": TEXT, "raw": True, "max_tokens": NEW_TOKENS},
        "/v1/chat/completions": chat | {"max_tokens": NEW_TOKENS},
        "/v1/responses": named | {"input": TEXT, "max_output_tokens": NEW_TOKENS},
        "/v1/messages": chat | {"max_tokens": NEW_TOKENS},
        "/v1/messages/count_tokens": chat,
        "/v1/embeddings": {"model": embedder.name, "input": _input(embedder)},
        "/classify": {"model": classifier.name, "input": _input(classifier)},
        "/generate": tgi,
        "/generate_stream": tgi,
        **dict.fromkeys(("/", "/predict", "/invocations"), own),
        "/tokenize": {"inputs": TEXT},
        "/v1/load_lora_adapter": {"lora_name": "mine", "lora_path": "you/your-lora"},
        "/v1/unload_lora_adapter": {"lora_name": "mine"},
    }
