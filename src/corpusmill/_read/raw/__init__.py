"""Raw formats, whose text has to be extracted: pages, crawls, Wikipedia, books and documents.

A reader only cuts out each record's bytes, and `extraction` says how those travel. The slow part,
extracting the text, is done by the workers, and only for chunks that do not exist yet.
"""
