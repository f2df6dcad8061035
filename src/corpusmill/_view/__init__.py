"""The viewer: a local web page that shows a corpus, runs or a folder of HDF5 files.

`viewer` starts the `server` on a `target`, which keeps a view of what is on the disk now. A view
has one method for each route under /api/, which takes a `Query` and returns what is sent as JSON.

    corpus       The rows of a corpus, under a layout that the page may change, and its `curation`.
    run          A run's status, `curves`, samples and `run_tables`; through `run_rows` its batches.
    comparison   Several runs side by side.
    hdf5         ModelZoo's files or exported ones, whose rows `hdf5_rows` interprets.

They share `sequences`, `search` and `figures`. The folder page/ holds the page itself, as plain
JavaScript modules with no build step.
"""
