"""Black boxes: endpoints, Python callables and saved answers. Importing this loads no torch."""

from bbda.sources.answers import Answers
from bbda.sources.opening import SourceSpec, open_sources
from bbda.sources.source import Source

__all__ = ["Answers", "Source", "SourceSpec", "open_sources"]
