"""Where in the corpus a clip or a picture is from."""
