"""Nearest neighbours, through FAISS."""
