"""The values that go into models and come out: generated from a seed, or read from and written to users' files."""

from refrt._feeds.declared import interface
from refrt._feeds.generate import generate_feeds
from refrt._feeds.layout import data_sets, read_data_set, read_value, write_data_set, write_value
from refrt._feeds.reading import read_arrays, read_feed_sets, read_feeds

__all__ = [
    "data_sets",
    "generate_feeds",
    "interface",
    "read_arrays",
    "read_data_set",
    "read_feed_sets",
    "read_feeds",
    "read_value",
    "write_data_set",
    "write_value",
]
