"""The corpus on disk.

    container, page_cache    the checksummed file format, and the caches that it reads through
    chunk, manifest          a file of documents, and the list of those that make up a version
    migrations               converting what earlier releases stored, as it is loaded
    folder                   where each file of a corpus lies
    documents, table         reading a version as one sequence of documents
    token_statistics         the bytes that tokens stand for, and the share of unknown ones
    selected                 a selection, which reads as a corpus of its kept documents
    inventory, prune         the corpora on this machine: listing, verifying and deleting them

docs/formats.md describes every file.
"""
