"""Class labels of any type, met a block at a time."""

from __future__ import annotations

import warnings
from numbers import Real
from typing import Any

import numpy as np
from sklearn.exceptions import DataConversionWarning

from hdmv.io.readers import is_instance, open_array
from hdmv.io.source import RowNumbers, Source

_MIXED = "The labels mix strings and numbers. Give them one type."


def open_labels(y: Any) -> list[Source]:
    """Give the labels and their row numbers, to go along with the data."""
    labels = open_array(y.to_numpy() if is_instance(y, "pandas", "DataFrame") else y)
    if labels.shape[1:] == (1,) and not labels.sparse:
        message = "A column-vector y was passed when a 1d array was expected."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    elif len(labels.shape) != 1:
        raise ValueError(f"y should be a 1d array of labels, but its shape is {labels.shape}.")
    if labels.dtype.kind not in "biufOUST":
        raise ValueError(f"Unknown label type: {labels.dtype}. Use whole numbers or strings.")
    return [labels, RowNumbers(labels.shape[0])]


def encode(
    block: np.ndarray, labels: np.ndarray, numbers: np.ndarray, nan_policy: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Give a block's labelled rows, its sorted classes, and each row's place among them."""
    labelled, classes, codes = classes_of(labels, numbers, nan_policy)
    return block[labelled], classes, codes


def classes_of(
    labels: np.ndarray, numbers: np.ndarray, nan_policy: str
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Give an index of the rows that have labels, their sorted classes, and their codes."""
    labels = np.asarray(labels).reshape(-1)
    if labels.dtype.kind in "OUST":
        # Hashing text is several times faster than sorting it.
        places: dict[Any, int] = {}
        codes = np.array([places.setdefault(x, len(places)) for x in labels.tolist()], np.intp)
        dtype = object if labels.dtype.kind == "T" else labels.dtype
        classes = np.fromiter(places, object, len(places)).astype(dtype)
    else:
        classes, codes = np.unique(labels, return_inverse=True)
        if labels.dtype.kind != "f":
            return slice(None), classes, codes
    listed = classes.tolist()
    missing = np.array([_is_missing(label) for label in listed], bool)
    if missing.any():
        labelled = ~missing[codes]
        if nan_policy != "omit":
            row = labelled.argmin()
            raise ValueError(
                f"y has no label at row {numbers[row]}: it holds {labels[row]} (a NaN, infinite or "
                "missing value). Repair it, or leave such rows out with nan_policy='omit'."
            )
        return labelled, *classes_of(labels[labelled], numbers[labelled], nan_policy)[1:]
    for code, label in enumerate(listed):
        if not (isinstance(label, str | bytes) or (isinstance(label, Real) and label % 1 == 0)):
            raise ValueError(
                f"Unknown label type: y holds {label!r} at row {numbers[(codes == code).argmax()]}."
                " Labels are whole numbers or strings, not continuous values."
            )
    classes, places_of_codes = union(classes)
    return slice(None), classes, places_of_codes[codes]


def union(*classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the sorted labels of all the arrays, and the place among them of each entry."""
    try:
        return np.unique(np.concatenate(classes), return_inverse=True)
    except TypeError as error:
        raise ValueError(_MIXED) from error


def _is_missing(label: Any) -> bool:
    if isinstance(label, float | np.floating):
        return not np.isfinite(label)
    return label is None or type(label).__name__ in ("NAType", "NaTType")
