"""The v2 codec: one event a line, and nothing checked but the envelope."""

from turnlog.format.codec import Codec


class V2Codec(Codec):
    version = 2
