"""The volumes of simplices that join a point to each of many bases.

A volume is the base's volume times the point's height above it. The height follows from the
point's inner products with the base's vertices, so it costs nothing more in more dimensions.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from hdmv.kernels.jit import kernel

# A squared height below this share of the squared lengths has lost half its digits.
_CANCELLED = 1e-8
# One below this share is the rounding of the coordinates themselves.
_FLAT = 1e-28
_BASES_AT_ONCE = 32
_LOG2_SERIES = tuple(tuple(2 / math.log(2) / (2 * n + 1) for n in range(m, m + 4)) for m in (4, 0))
_EXP2_SERIES = tuple(
    tuple(math.log(2) ** n / math.factorial(n) for n in range(m, m + 4)) for m in (8, 4, 0)
)
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_inlined = partial(kernel, forceinline=True, fastmath={"contract"})


class Bases(NamedTuple):
    """Factored bases. Edges run from a base's first corner, which is nearest to the origin."""

    vertices: np.ndarray
    #: The squared length of each vertex.
    norms: np.ndarray
    #: For each base, the numbers of its k vertices.
    corners: np.ndarray
    #: The edges in an orthonormal frame: lower triangular, with the diagonal inverted.
    triangles: np.ndarray
    #: The inner product of each edge with the first corner.
    offsets: np.ndarray
    #: The squared volume of each base, over the largest. A flat base has 0.
    weights: np.ndarray


def factor_bases(vertices: np.ndarray, corners: np.ndarray) -> Bases:
    """Factor each base once."""
    n_bases, k = corners.shape
    norms = np.einsum("ij,ij->i", vertices, vertices)
    corners = np.take_along_axis(corners, norms[corners].argsort(axis=1, kind="stable"), axis=1)
    coordinates = vertices
    if 2 * len(vertices) < vertices.shape[1]:
        coordinates = np.ascontiguousarray(np.transpose(np.linalg.qr(vertices.T, mode="r")))
    triangles, offsets = np.zeros((n_bases, k - 1, k - 1)), np.zeros((n_bases, k - 1))
    logs = _factor(coordinates, norms, corners, triangles, offsets)
    weights = np.exp(logs - logs.max()) if logs.max() > -np.inf else np.zeros(n_bases)
    return Bases(vertices, norms, corners, triangles, offsets, weights)


@kernel
def _factor(
    vertices: np.ndarray,
    norms: np.ndarray,
    corners: np.ndarray,
    triangles: np.ndarray,
    offsets: np.ndarray,
) -> np.ndarray:
    logs, frame = np.zeros(len(corners)), np.empty((corners.shape[1], vertices.shape[1]))
    for base in range(len(corners)):
        corner, triangle = corners[base], triangles[base]
        for i in range(len(corner) - 1):
            vertex, first = vertices[corner[i + 1]], vertices[corner[0]]
            square = _extend(frame, i, vertex, first, triangle[i])
            if square <= _FLAT * norms[corner[i + 1]]:
                logs[base], triangle[:] = -np.inf, 0.0
                break
            logs[base] += np.log(square)
            triangle[i, i] = 1 / np.sqrt(square)
            offset = 0.0
            for j in range(len(first)):
                offset += (vertex[j] - first[j]) * first[j]
            offsets[base, i] = offset
    return logs


@kernel
def _extend(
    frame: np.ndarray, size: int, point: np.ndarray, first: np.ndarray, along: np.ndarray
) -> float:
    """Add a direction to a frame by modified Gram-Schmidt, and give the squared height."""
    width = len(point)
    for j in range(width):
        frame[size, j] = point[j] - first[j]
    for i in range(size):
        part = 0.0
        for j in range(width):
            part += frame[size, j] * frame[i, j]
        for j in range(width):
            frame[size, j] -= part * frame[i, j]
        along[i] = part
    square = 0.0
    for j in range(width):
        square += frame[size, j] ** 2
    shrink = 1 / np.sqrt(square)
    for j in range(width):
        frame[size, j] *= shrink
    return square


@kernel
def _squared_heights(
    bases: Bases,
    start: int,
    points: np.ndarray,
    norms: np.ndarray,
    products: np.ndarray,
    places: np.ndarray,
    along: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill a row of ``out`` for each base from ``start``, and a column for each point.

    ``places`` gives the row of ``products`` for each corner of these bases. ``along`` gets the
    points' coordinates in each base's frame, or in the last if it has one slot.
    """
    corners, triangles, n_points = bases.corners, bases.triangles, len(points)
    for row in range(len(out)):
        base, slot = start + row, min(row, len(along) - 1)
        first, first_norm = places[row, 0], bases.norms[corners[base, 0]]
        for j in range(n_points):
            out[row, j] = norms[j] + first_norm - 2 * products[first, j]
        for i in range(corners.shape[1] - 1):
            vertex, offset = places[row, i + 1], bases.offsets[base, i]
            shrink = triangles[base, i, i]
            for j in range(n_points):
                along[slot, i, j] = (products[vertex, j] - products[first, j] - offset) * shrink
            for earlier in range(i):
                part = triangles[base, i, earlier] * shrink
                for j in range(n_points):
                    along[slot, i, j] -= part * along[slot, earlier, j]
            for j in range(n_points):
                out[row, j] -= along[slot, i, j] ** 2
        n_cancelled = 0
        for j in range(n_points):
            n_cancelled += out[row, j] <= _CANCELLED * (norms[j] + first_norm)
        if n_cancelled:
            _measure_again(bases, base, points, norms, out[row])


@kernel
def _measure_again(
    bases: Bases, base: int, points: np.ndarray, norms: np.ndarray, squares: np.ndarray
) -> None:
    """Replace the squared heights that cancelled with ones from the coordinates."""
    corner, vertices = bases.corners[base], bases.vertices
    k, first, first_norm = len(corner), vertices[corner[0]], bases.norms[corner[0]]
    frame, along = np.empty((0, 0)), np.empty(0)
    for j in range(len(points)):
        size = norms[j] + first_norm
        if squares[j] > _CANCELLED * size:
            continue
        squares[j] = 0.0
        if not bases.weights[base] or _is_corner(points[j], vertices, corner):
            continue
        if not len(frame):
            frame, along = np.empty((k, len(first))), np.empty(k)
            for i in range(k - 1):
                _extend(frame, i, vertices[corner[i + 1]], first, along)
        square = _extend(frame, k - 1, points[j], first, along)
        if square > _FLAT * size:
            squares[j] = square


@kernel
def _is_corner(point: np.ndarray, vertices: np.ndarray, corner: np.ndarray) -> bool:
    for vertex in corner:
        if point[0] == vertices[vertex, 0]:
            n_equal = 0
            for j in range(len(point)):
                n_equal += point[j] == vertices[vertex, j]
            if n_equal == len(point):
                return True
    return False


@kernel
def log_power_sums(
    bases: Bases,
    groups: np.ndarray,
    delta: float,
    points: np.ndarray,
    norms: np.ndarray,
    products: np.ndarray,
) -> np.ndarray:
    """Give the log of the sum of volume^delta, for each group of bases and each point.

    ``groups`` are the edges of the groups, and ``products`` is ``vertices @ points.T``. If
    it is empty, the products are formed a few bases at a time, and so never leave the cache. Each
    point's sum is kept relative to its largest term, so no ``delta`` overflows.
    """
    (n_points, width), k, power = points.shape, bases.corners.shape[1], delta / 2
    along, is_streamed = np.empty((1, k - 1, n_points)), not len(products)
    in_turn = np.arange(_BASES_AT_ONCE * k).reshape(-1, k)
    gathered = np.zeros((in_turn.size * is_streamed, width))
    if is_streamed:
        products = np.empty((in_turn.size, n_points))
    buffer, logs = np.empty((_BASES_AT_ONCE, n_points)), np.zeros((len(groups) - 1, n_points))
    peaks, shrink = np.empty(n_points), np.empty(n_points)
    for group in range(len(logs)):
        totals = logs[group]
        peaks[:], shrink[:] = 1e-300, 1e300
        for start in range(groups[group], groups[group + 1], _BASES_AT_ONCE):
            squares = buffer[: min(_BASES_AT_ONCE, groups[group + 1] - start)]
            places = bases.corners[start : start + len(squares)]
            if is_streamed:
                for i, vertex in enumerate(places.ravel()):
                    for j in range(width):
                        gathered[i, j] = bases.vertices[vertex, j]
                np.dot(gathered[: places.size], points.T, products[: places.size])
                places = in_turn
            _squared_heights(bases, start, points, norms, products, places, along, squares)
            for row in range(len(squares)):
                weight = bases.weights[start + row]
                for j in range(n_points):
                    square = squares[row, j] * weight
                    squares[row, j] = square
                    peaks[j] = max(square, peaks[j])
            for j in range(n_points):
                earlier, shrink[j] = shrink[j], 1 / peaks[j]
                totals[j] *= _power(shrink[j] / earlier, power)
            _add_powers(squares, shrink, power, totals)
        for j in range(n_points):
            totals[j] = np.log(totals[j]) + power * np.log(peaks[j])
    return logs


@kernel
def _add_powers(squares: np.ndarray, shrink: np.ndarray, power: float, totals: np.ndarray) -> None:
    for row in range(len(squares)):
        if power == 0.5:
            for j in range(len(totals)):
                totals[j] += np.sqrt(squares[row, j] * shrink[j])
        elif power == 1:
            for j in range(len(totals)):
                totals[j] += squares[row, j] * shrink[j]
        else:
            for j in range(len(totals)):
                totals[j] += _power(squares[row, j] * shrink[j], power)


@_inlined
def _power(value: float, power: float) -> float:
    """Raise a number from 0 to 1 to a power. Unlike the C library's, this one vectorises."""
    bits = np.float64(value).view(np.int64)
    exponent = np.int32((bits - _ROOT_HALF_BITS) >> 52)
    mantissa = np.int64(bits - (np.int64(exponent) << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    log2 = max(power * (exponent + ratio * _series(_LOG2_SERIES, ratio * ratio)), -1000.0)
    whole = np.rint(log2)
    two_to_whole = np.int64((np.int64(np.int32(whole)) + 1023) << 52).view(np.float64)
    result = _series(_EXP2_SERIES, log2 - whole) * two_to_whole
    return result if value > 0 else 0.0


@_inlined
def _series(terms: tuple[tuple[float, ...], ...], x: float) -> float:
    """Sum a power series four terms at a time, so that few steps wait for the one before."""
    square, total = x * x, 0.0
    for a, b, c, d in terms:
        total = total * (square * square) + ((a + b * x) + (c + d * x) * square)
    return total


@kernel
def feet(bases: Bases, point: np.ndarray, products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give a point's squared height above each base, and its foot as shares of the corners."""
    n_bases, k = bases.corners.shape
    along, squares = np.empty((n_bases, k - 1, 1)), np.empty((n_bases, 1))
    norms, shares = np.full(1, np.sum(point * point)), np.ones((n_bases, k))
    points, column = point.reshape(1, -1), products.reshape(-1, 1)
    _squared_heights(bases, 0, points, norms, column, bases.corners, along, squares)
    for base in range(n_bases):
        for i in range(k - 2, -1, -1):
            share = along[base, i, 0]
            for later in range(i + 1, k - 1):
                share -= bases.triangles[base, later, i] * shares[base, later + 1]
            shares[base, i + 1] = share * bases.triangles[base, i, i]
            shares[base, 0] -= shares[base, i + 1]
    return squares.ravel(), shares
