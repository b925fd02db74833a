"""What `reach serve` serves."""

from collections.abc import Collection, Mapping

from fastapi import FastAPI
from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from starlette.routing import Route

from agent_reach.reach import Reach
from agent_reach.server.gate import Gate
from agent_reach.server.gateway import Request, mcp_server
from agent_reach.server.grant import Grant


def application(reach: Reach, grants: Mapping[str, Grant], hosts: Collection[str]) -> FastAPI:
    sessions = StreamableHTTPSessionManager(mcp_server(reach, _grant_of))
    app = FastAPI(openapi_url=None, lifespan=lambda _: sessions.run())
    app.add_middleware(Gate, grants=grants, hosts=hosts)
    app.router.routes.append(Route("/mcp", StreamableHTTPASGIApp(sessions)))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


def _grant_of(request: Request) -> Grant:
    assert request.request is not None
    grant: Grant = request.request.state.grant
    return grant
