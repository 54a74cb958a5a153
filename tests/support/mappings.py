"""A third party's mapping, in a module that a worker process can import."""

from turnlog.conversation import Edit, ItemMapping


class Lines(ItemMapping):
    name = "Acme SDK"

    def __init__(self, event_type):
        self.event_types = frozenset({event_type})

    def edit(self, event):
        return Edit(add=event.data)

    def to_messages(self, item):
        content = [{"type": "text", "text": item.value}]
        return [{"id": item.id, "role": "user", "source": {"kind": "user"}, "content": content}]
