"""Similar scenes: the indexes, filters and reranking. All of FAISS is here."""
