"""Readers, the Zarr writer and model files."""
