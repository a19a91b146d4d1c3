"""Methods on pictures, as functions on arrays.

A picture is a uint8 array, (height, width, 3) in RGB order or (height, width) in grey. x runs right and y down, in
pixels, and a flow vector is (dx, dy): `first(p) ~ second(p + flow(p))`. Words and stored flow share one grid of 8 px
cells, with `height // 8` rows and `width // 8` columns, which starts at the top left corner.
"""

CELL = 8
