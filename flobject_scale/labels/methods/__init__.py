"""Labels and boxes for a picture, from the labels of similar scenes. All of it works on arrays."""
