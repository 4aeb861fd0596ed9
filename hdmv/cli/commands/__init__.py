"""One module per command: ``NAME.py`` defines the Click command ``NAME``.

Every run imports all of them, so they import NumPy and the library inside their functions.
"""
