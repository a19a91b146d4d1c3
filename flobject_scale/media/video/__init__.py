"""Reading and writing video: containers, clocks, frames and sound."""
