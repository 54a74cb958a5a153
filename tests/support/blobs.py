"""The smallest driver, for tests that look at a store's objects or swap them."""

import time

from turnlog.backends import Blob, BlobStore
from turnlog.backends.objects.store import ObjectStore


class DictBlobs(BlobStore):
    def __init__(self):
        self.values = {}

    def open(self):
        return ObjectStore(self, "dict://")

    def get(self, key):
        return self.values.get(key, (None, 0))[0]

    def list(self, prefix):
        found = self.values.copy().items()
        return [Blob(key, len(data), modified) for key, (data, modified) in found if key.startswith(prefix)]

    def create(self, key, data):
        value = (data, time.time())
        return self.values.setdefault(key, value) is value

    def put(self, key, data):
        self.values[key] = (data, time.time())

    def remove(self, keys):
        for key in keys:
            self.values.pop(key, None)
