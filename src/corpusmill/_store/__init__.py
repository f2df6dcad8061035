"""The corpus on disk: chunks, manifests and the folder that holds them."""
