"""An image's bytes as the `data:` URL that a request holds."""

import base64


class KeptImage(bytes):
    """The bytes of an image that a store keeps in memory. They carry their URL, so that it is made only once."""

    url = ""


def data_url(content: bytes, media_type: str) -> str:
    start = f"data:{media_type};base64,"
    if isinstance(content, KeptImage) and content.url.startswith(start):
        return content.url
    url = start + base64.b64encode(content).decode()
    if isinstance(content, KeptImage):
        content.url = url
    return url
