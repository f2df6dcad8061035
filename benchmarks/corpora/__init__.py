"""Curating, loading, packing, exporting and viewing a corpus."""
