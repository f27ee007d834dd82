"""Public corpora: their authors, terms of use, download and preparation."""

from rnnhub.data.corpora.catalog import CORPORA
from rnnhub.data.corpora.entry import Corpus
from rnnhub.data.corpora.fetching import locate

__all__ = ["CORPORA", "Corpus", "locate"]
