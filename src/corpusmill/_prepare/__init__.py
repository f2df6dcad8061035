"""`prepare`: split the input into chunks, reuse those that exist, and have the others tokenized.

    CorpusSpec -> Request -> probe -> Job -> Scan -> Chunker -> ChunkCache or Executor -> Assembly

The calling process only finds the records' borders and hashes them. Workers parse, shape, tokenize
and write. Start with `command`, and then `job`.
"""
