"""Find the spans that sources share, and choose which of several whole copies to keep.

1. `finding` and `linking` match each piece of a source against the corpus. Each verified shared span is a link.
2. `batches` divides the linked sources, and `comparing` has workers go through each batch with `reviewing`.
3. `measuring` decodes likely whole copies side by side, and `losses` says what each file lacks.
4. `keeping` groups the whole copies, and picks the file of each group that lacks nothing.
5. `spans` and `pairs` turn links and comparisons into the table of pairs, which `updating` saves and `listing` reads.
6. `families` gives each new video the family that a split goes by, and `intros` says which pairs make no tie.
"""
