"""Images in a chat's messages, as OpenAI's protocol has them: `image_url` parts that hold data URLs."""

from collections.abc import Callable
from typing import Any

from ..data.examples.messages import BadRow

MAX_IMAGES = 16


def with_images_as_text(
    messages: list[dict[str, Any]], text_for: Callable[[str], str]
) -> list[dict[str, Any]]:
    """Each image gives way to the text that `text_for` makes of its data URL."""
    count = 0

    def as_text(part: Any, role: Any) -> Any:
        nonlocal count
        if not _is_image(part):
            return part
        if (count := count + 1) > MAX_IMAGES:
            raise BadRow(f"The conversation has over {MAX_IMAGES} images, which is the limit.")
        if role != "user":
            raise BadRow("Only a message with the role user can hold an image.")
        url = part.get("image_url")
        url = url.get("url") if isinstance(url, dict) else url
        if not isinstance(url, str) or url[:5].lower() != "data:":
            raise BadRow(
                "An image's `url` must hold the image itself, as in `data:image/png;base64,...`. "
                "The studio fetches no address for a chat."
            )
        return {"type": "text", "text": text_for(url)}

    def joined(message: dict[str, Any]) -> dict[str, Any]:
        content = message.get("content")
        if not isinstance(content, list) or not any(map(_is_image, content)):
            return message
        parts = [as_text(part, message.get("role")) for part in content]
        texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
        # With nothing between them, as a model's own template joins them.
        return message | {"content": "".join(texts) if all(isinstance(t, str) for t in texts) else parts}  # type: ignore[arg-type]

    return list(map(joined, messages))


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"
