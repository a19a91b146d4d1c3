"""Find where in the corpus a clip or a picture is from.

1. `shortlist`: the query's nearest stored frames vote for a source and an offset in time. One pair of frames is then
   registered by its keypoints, which gives an anchor.
2. For a clip, `views` refines the anchor's transform, and `placing` aligns the clip in time.
3. For a picture, `moments` compares it with the stored frames, and `exact_frame` with decoded video.

A view is a 3 x 3 affine transform from one frame to another, in fractions of their widths and heights.
A frame's detail is its local contrast on a fixed grid, and two frames' agreement is the share of textured blocks in
which their details correlate. All three come from `vision.registration`.
"""
