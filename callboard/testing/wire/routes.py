"""Which addresses a vendor serves."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from callboard.testing.wire import stored
from callboard.testing.wire.errors import Json, Refused, error_response, refused
from callboard.testing.wire.service import Service
from callboard.testing.wire.serving import parse, refusing_malformed, serve

Endpoint = Callable[[Service, web.Request, Json], Json]

_LARGEST_BODY = 256 * 2**20
_RESPONSES: list[tuple[str, str, Endpoint]] = [
    ("POST", "/responses/compact", stored.compact),
    ("GET", "/responses/{id}", stored.get_response),
    ("DELETE", "/responses/{id}", stored.delete_response),
    ("GET", "/responses/{id}/input_items", stored.list_input_items),
]
_CONVERSATIONS: list[tuple[str, str, Endpoint]] = [
    ("POST", "/conversations", stored.create_conversation),
    ("GET", "/conversations/{id}", stored.get_conversation),
    ("DELETE", "/conversations/{id}", stored.delete_conversation),
    ("POST", "/conversations/{id}/items", stored.append_items),
    ("GET", "/conversations/{id}/items", stored.list_items),
]


def application(service: Service) -> web.Application:
    vendor = service.vendor

    async def chat(http: web.Request) -> web.StreamResponse:
        return await serve("chat", service, http)

    async def responses(http: web.Request) -> web.StreamResponse:
        return await serve("responses", service, http)

    async def messages(http: web.Request) -> web.StreamResponse:
        return await serve("messages", service, http)

    routes: list[tuple[str, str, Handler]] = [
        ("POST", "/chat/completions", chat),
        ("POST", "/messages", messages),
    ]
    endpoints: list[tuple[str, str, Endpoint]] = [("GET", "/models", stored.list_models)]
    if vendor.responses:
        routes.append(("POST", "/responses", responses))
        endpoints += _RESPONSES
    if vendor.conversations:
        endpoints += _CONVERSATIONS
    routes += [(method, path, _handler(endpoint, service)) for method, path, endpoint in endpoints]

    app = web.Application(client_max_size=_LARGEST_BODY)
    for prefix in (vendor.prefix, "/openai") if vendor.deployments else (vendor.prefix,):
        app.add_routes(web.route(method, prefix + path, handler) for method, path, handler in routes)
    if vendor.deployments:
        app.router.add_post("/openai/deployments/{deployment}/chat/completions", chat)
    app.router.add_route("*", "/{anything:.*}", _handler(_unknown_route, service))
    return app


def _handler(endpoint: Endpoint, service: Service) -> Handler:
    async def handle(http: web.Request) -> web.StreamResponse:
        raw = await http.read()
        try:
            service.admit(http)
            with refusing_malformed():
                return web.json_response(endpoint(service, http, parse(raw)))
        except Refused as refusal:
            service.record(refusal)
            return error_response(refusal.error, service.vendor)

    return handle


def _unknown_route(service: Service, http: web.Request, body: Json) -> Json:
    raise refused("unknown_route", f"Invalid URL ({http.method} {http.path})", status=404)
