"""`prepare`: split the input into chunks, reuse those that exist, and have the others tokenized.

    Request -> probe -> Job -> Scan -> Chunker -> ChunkCache, or an Executor -> Assembly

The calling process only finds the records' borders and hashes them. Workers parse, shape, tokenize
and write. Start with `command`, and then `job`.
"""
