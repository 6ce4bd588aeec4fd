"""Serves the web page and the OpenAPI page. Their links are relative, so that they work under a proxy's prefix."""

import base64
import hashlib
import re
from pathlib import Path

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, Response
from fastapi.staticfiles import StaticFiles

from .access import CONTENT_SECURITY_POLICY

_PAGE_FOLDER = Path(__file__).parent / "page"


def add_pages(app: FastAPI) -> None:
    html = (_PAGE_FOLDER / "index.html").read_text("utf-8")
    # The policy allows the page's one inline script by its hash.
    (inline_script,) = re.findall(r"<script>(.*?)</script>", html)
    digest = base64.b64encode(hashlib.sha256(inline_script.encode()).digest()).decode()
    page_policy = f"{CONTENT_SECURITY_POLICY}; script-src 'self' 'sha256-{digest}'"

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": page_policy})

    @app.get("/docs", include_in_schema=False)
    async def openapi_page() -> Response:
        response = get_swagger_ui_html(
            openapi_url="openapi.json",
            title="sdtriton",
            swagger_js_url="docs-files/swagger-ui-bundle.js",
            swagger_css_url="docs-files/swagger-ui.css",
            swagger_favicon_url="data:,",
            swagger_ui_parameters={"validatorUrl": None},
        )
        inline = "script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"
        response.headers["Content-Security-Policy"] = f"{CONTENT_SECURITY_POLICY}; {inline}"
        return response

    app.mount("/page", StaticFiles(directory=_PAGE_FOLDER))
    app.mount("/docs-files", StaticFiles(packages=[("fastapi_offline", "static")]))
