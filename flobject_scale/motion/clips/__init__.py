"""Short clips that animate a still picture.

`moving.py` moves the picture's own objects. It refines their `outlines`, cuts them out as `layers` with their
`shadows`, fills the background behind them by `inpainting`, and draws them along their `paths`.

`inserting.py` brings in a thing from a similar scene. It lists `candidates`, compares their `grounds` with the
picture's for `placing`, and cuts the best one out of its video as one of the `sprites`.
"""

RATE = 25  # frames a second
FRAMES = 50
