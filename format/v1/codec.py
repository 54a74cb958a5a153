"""The v1 codec. On disk, v1 is v0."""

from turnlog.format.v0.codec import V0Codec


class V1Codec(V0Codec):
    version = 1
