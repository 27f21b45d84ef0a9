"""The status page: one document, which loads nothing but /status.json."""

import base64
import functools
import hashlib
from importlib.resources import files


@functools.cache
def status_page() -> tuple[str, str]:
    """The HTML, and a Content-Security-Policy that lets only its own style and script run."""
    folder = files(__name__)
    html = (folder / "page.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for directive, names in (
        ("style-src", ["page.css"]),
        ("script-src", ["elements.js", "page.js"]),
    ):
        for name in names:
            source = (folder / name).read_text("utf-8")
            html = html.replace(f"{{{{{name}}}}}", source)
            digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
            directive += f" 'sha256-{digest}'"
        policy.append(directive)
    return html, "; ".join(policy)


def sign_in_page() -> str:
    return (files(__name__) / "sign_in.html").read_text("utf-8")
