"""Reads the Authorization header."""

import base64

from starlette.datastructures import Headers


def bearer_token(headers: Headers) -> str:
    """It is empty if there is none."""
    return _credentials(headers, "bearer")


def basic_credentials(headers: Headers) -> tuple[str, str]:
    """Returns the user name and the password. Both are empty if there are none, or if they can't be read."""
    try:
        text = base64.b64decode(_credentials(headers, "basic")).decode(errors="replace")
    except ValueError:
        return "", ""
    user, _, password = text.partition(":")
    return user, password


def _credentials(headers: Headers, scheme: str) -> str:
    given_scheme, _, credentials = headers.get("authorization", "").partition(" ")
    return credentials.strip() if given_scheme.lower() == scheme else ""
