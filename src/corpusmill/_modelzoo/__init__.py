"""A ModelZoo configuration, translated onto `prepare`, layouts and the HDF5 export."""
