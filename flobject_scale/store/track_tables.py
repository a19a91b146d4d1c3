"""What `track` found: tracklets, which are short and have masks, and the tracks that they are joined into."""

import pyarrow as pa

_FLOATS = pa.list_(pa.float32())

TRACKLETS = pa.schema(
    [
        ("frame_id", pa.string()),  # of the stored frame of its shot that is nearest to its window
        ("tracklet_id", pa.string()),
        ("shot_start", pa.float64()),  # of the whole shot
        ("width", pa.int32()),  # of the footage that was followed, which is the whole frame, scaled
        ("height", pa.int32()),
        ("times", pa.list_(pa.float64())),
        ("boxes", _FLOATS),  # x, y, width and height for each time, in that footage's pixels
        ("score", pa.float32()),
        ("motion", pa.float32()),
        ("embedding", _FLOATS),
        ("colours", _FLOATS),
        ("portrait_time", pa.float64()),
        ("portrait", pa.binary()),  # a JPEG of its clearest view, with a margin
        ("portrait_mask", pa.string()),
        ("masks", pa.list_(pa.string())),
    ]
)

TRACKS = pa.schema(
    [
        ("frame_id", pa.string()),  # of the stored frame of its shot that is nearest to `time`
        ("track_id", pa.string()),
        ("source", pa.string()),
        ("shot_start", pa.float64()),  # of the whole shot
        ("start", pa.float64()),  # of the first frame that shows it
        ("end", pa.float64()),  # when the last one ends
        ("score", pa.float32()),
        ("group", pa.int32()),
        ("time", pa.float64()),  # of its clearest view
        ("box", _FLOATS),  # there, in the source's pixels
        ("times", pa.list_(pa.float64())),
        ("boxes", _FLOATS),  # x, y, width and height for each time, in the source's pixels
        ("tracklets", pa.list_(pa.string())),  # their ids, in order
        ("embedding", _FLOATS),
        ("portrait", pa.binary()),
        ("portrait_mask", pa.string()),
    ]
)
