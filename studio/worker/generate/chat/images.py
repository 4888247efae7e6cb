"""The images that come with a question. They are held in memory, and never written anywhere."""

from collections.abc import Sequence

from ....data.examples.messages import Message
from ....data.images.decoding import data_url_bytes, decode, measure
from ....data.images.marks import ImageRef, images_of
from ....data.images.store import image_id
from ....errors import InputError
from ...vision.source import ImageSource, RowImage
from .served import ServedModel


class SentImages:
    def __init__(self) -> None:
        self.contents: dict[ImageRef, bytes] = {}

    def mark_for(self, url: str) -> str:
        content = data_url_bytes(url)
        image = ImageRef(image_id(content), *measure(content))
        self.contents[image] = content
        return image.mark

    def in_prompt(
        self, model: ServedModel, messages: Sequence[Message], ids: list[int]
    ) -> tuple[RowImage, ...]:
        """Whatever is wrong is refused here: in a pass, it would end the answers of other callers too."""
        sight = model.template.sight if model.template else None
        if sight is None or not (images := images_of(messages)):
            return ()
        if not self.contents.keys() >= set(images):
            raise InputError("A message names an image that was not sent. Send it as an `image_url` part.")
        if ids.count(model.tokenizer.convert_tokens_to_ids(sight.soft_token)) != sum(
            map(sight.count, images)
        ):
            raise InputError(f"This model keeps {sight.soft_token} for images. Take it out of the text.")
        contents = {image.id: content for image, content in self.contents.items()}
        source = ImageSource(lambda id: decode(contents[id]), model.image_processor)
        return source.of(sight.spans(model.tokenizer, ids, images))
