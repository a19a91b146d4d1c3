"""FFmpeg's filters on decoded frames."""

from fractions import Fraction

import av
from av.filter import Graph


def chain_for(frame: av.VideoFrame, *filters: str) -> Graph:
    """Return a graph that applies filters in turn to frames like this one. Each is written as `name=options`."""
    graph = Graph()
    graph.threads = 1
    tick = frame.time_base or Fraction(1, 1000)
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=tick)
    nodes = [graph.add(*text.split("=", 1)) for text in (*filters, "buffersink")]
    graph.link_nodes(source, *nodes).configure()
    return graph


def filtered(frame: av.VideoFrame, *filters: str) -> av.VideoFrame:
    """Put one frame through filters, and return the first frame that comes out."""
    graph = chain_for(frame, *filters)
    graph.vpush(frame)
    return graph.vpull()
