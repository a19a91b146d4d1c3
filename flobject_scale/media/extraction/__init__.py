"""From a piece of video to rows of the frames table."""
