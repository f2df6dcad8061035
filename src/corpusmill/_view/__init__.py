"""The viewer: a local page on a corpus, a run or a folder of HDF5 files."""
