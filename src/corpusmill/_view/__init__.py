"""The viewer: a local web page that shows a corpus, a run or a folder of HDF5 files.

`viewer` picks a view for its target and starts the `server`. A view has one method for each route
under /api/, which takes a `Query` and returns what is sent as JSON. There are three:

    corpus   The rows of a corpus, under a layout that the page may change.
    run      A run's curves, the batch of each step, and its corpora.
    hdf5     ModelZoo's files or exported ones, whose rows `hdf5_rows` interprets.

They share `sequences`, `search` and `figures`. The folder page/ holds the page itself, as plain
JavaScript modules with no build step.
"""
