"""Keeping the images that a model is sent again with every request."""

import copy
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

from turnlog.conversation.images import KeptImage
from turnlog.format.attachments import reference_of
from turnlog.format.limits import MIB
from turnlog.format.shapes import objects_in

MOST_BYTES = 32 * MIB  # Their `data:` URLs take four thirds as much again.


class InUse:
    """As long as a writer holds this, its session refers to the image, which therefore has not been deleted."""


class ImageCache:
    """One store's images. Only one that is in use is kept or served, so a deleted image is never served."""

    def __init__(self) -> None:
        self._scope: Hashable = None
        self._in_use: weakref.WeakValueDictionary[Hashable, InUse] = weakref.WeakValueDictionary()
        self._kept: dict[Hashable, KeptImage] = {}  # By scope and reference, the oldest first.
        self._mutex = threading.Lock()

    def over(self, scope: Hashable) -> Self:
        """The cache of a scoped store. It shares this one's room, but sees only its own scope's images."""
        scoped = copy.copy(self)
        scoped._scope = scope
        return scoped

    def use(self, messages: Iterable[Any]) -> list[InUse]:
        """Declare the images of a writer's messages to be in use."""
        blocks = (it for message in messages for it in objects_in(message["content"]) if it.get("type") == "image")
        with self._mutex:
            return [self._in_use.setdefault((self._scope, ref), InUse()) for ref in map(reference_of, blocks) if ref]

    def read(self, block: Any, fetch: Callable[[], bytes]) -> bytes:
        """The content that the block refers to, from memory or else from `fetch`."""
        if (key := (self._scope, reference_of(block))) not in self._in_use:
            return fetch()
        if (image := self._kept.get(key)) is None:
            image = KeptImage(fetch())
            with self._mutex:
                self._keep(key, image)
        return image

    def clear(self) -> None:
        with self._mutex:
            self._kept.clear()

    def _keep(self, key: Hashable, image: KeptImage) -> None:
        """None that is in use gives way, or a long conversation would push out each image just before it is needed."""
        excess = len(image) + sum(map(len, self._kept.values())) - MOST_BYTES
        for old in list(self._kept):
            if excess > 0 and old not in self._in_use:
                excess -= len(self._kept.pop(old))
        if excess <= 0:
            self._kept[key] = image
