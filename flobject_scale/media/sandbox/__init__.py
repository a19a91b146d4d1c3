"""The child process in which all of a user's files are decoded."""
