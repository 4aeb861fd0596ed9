"""Planning, the routes, and maps and reductions on Dask."""
