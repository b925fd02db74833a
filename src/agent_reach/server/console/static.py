"""The stylesheet and the icon, the way home, and the page for unknown URLs."""

from importlib.resources import files

from starlette.responses import RedirectResponse, Response

from agent_reach.server.auth import STATIC
from agent_reach.server.console.page import CurrentPage, page_router

router = page_router()


@router.get(STATIC + "console.css")
def stylesheet() -> Response:
    """Serve all the styles as one sheet. The common ones come first, so that those of a page can override them."""
    sheets = sorted(
        (files(__package__) / "styles").iterdir(), key=lambda file: (not file.name.startswith("common"), file.name)
    )
    return Response(b"\n".join(sheet.read_bytes() for sheet in sheets), media_type="text/css")


@router.get(STATIC + "icon.svg")
def icon() -> Response:
    """Serve the icon."""
    return Response((files(__package__) / "icon.svg").read_bytes(), media_type="image/svg+xml")


@router.get("/")
@router.get("/console/")
def home(ctx: CurrentPage) -> Response:
    """Redirect to the overview."""
    return RedirectResponse(ctx.link(), 303)


@router.get("/console/{rest:path}")
def not_found(ctx: CurrentPage) -> Response:
    """Show the error page for an unknown URL."""
    return ctx.error_page(404, "problem.nowhere")
