"""Writing a corpus in the file formats of other trainers.

`command` looks the format up in its table, and asks it for the files of each split. A format only
describes its files, as `outputs`, and writes nothing yet:

    streams   Megatron-LM, nanoGPT and llm.c read whole documents, end to end.
    tables    Parquet and SageMaker's JSON hold rows, as Hugging Face lays them out.
    hdf5      Cerebras ModelZoo reads rows as the arrays that `samples` defines.

`writing` then writes the files that are missing, and records each in the journal of the `folder`,
from which a killed export resumes. `command` refuses beforehand what a format cannot hold.
"""
