"""FFmpeg's filters on decoded frames."""

from fractions import Fraction

import av
from av.filter import Graph


def chain_for(frame: av.VideoFrame, *filters: str) -> Graph:
    """Return a graph of filters, each written as `name=options`, for frames like this one."""
    graph, tick = Graph(), frame.time_base or Fraction(1, 1000)
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=tick)
    graph.link_nodes(source, *(graph.add(*each.split("=", 1)) for each in (*filters, "buffersink"))).configure()
    return graph


def filtered(frame: av.VideoFrame, *filters: str) -> av.VideoFrame:
    """Return the first frame that filters make of one."""
    graph = chain_for(frame, *filters)
    graph.vpush(frame)
    return graph.vpull()
