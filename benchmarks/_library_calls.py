"""What each kernel computes, by OpenCV, numpy or FAISS. Each function takes its kernel's arguments.

Where the kernel fills an array that it is given, the function here leaves that alone and returns a new one.
"""

import cv2
import faiss
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.alignment.sift import residuals
from flobject_scale.media.video.shrinking import values_of
from flobject_scale.vision.flow import dense_flow, on_grid


def block_means(plane, height, width):
    """The mean of each block of that size."""
    return cv2.resize(plane, (plane.shape[1] // width, plane.shape[0] // height), interpolation=cv2.INTER_AREA)


def gradients(luma):
    return cv2.Sobel(luma, cv2.CV_32F, 1, 0, ksize=1), cv2.Sobel(luma, cv2.CV_32F, 0, 1, ksize=1)


def shrunk(frame, number, width, height):
    plane = frame.planes[number]
    return cv2.resize(values_of(plane)[:, : plane.width], (width, height), interpolation=cv2.INTER_AREA)


def grid_flow(first, second):
    return on_grid(dense_flow(first, second))


def homography(matches, tolerance, draws):
    points, targets = np.ascontiguousarray(matches[:2].T), np.ascontiguousarray(matches[2:].T)
    matrix, _ = cv2.findHomography(points, targets, cv2.RANSAC, tolerance, maxIters=len(draws))
    return np.eye(3) if matrix is None else matrix


def cell_histograms(luma):
    magnitude, angle = (plane[1:-1, 1:-1] for plane in cv2.cartToPolar(*gradients(luma)))
    rows, columns = magnitude.shape[0] // 8, magnitude.shape[1] // 8
    position = angle * np.float32(9 / np.pi)
    lower = np.floor(position)
    upper_share = magnitude * (position - lower)
    cells = np.add.outer(np.arange(rows).repeat(8) * columns, np.arange(columns).repeat(8))
    bins = (cells * 9 + (np.arange(19) % 9).take(lower.astype(np.intp))).ravel()
    below, above = (
        np.bincount(bins, share.ravel(), rows * columns * 9).reshape(rows, columns, 9)
        for share in (magnitude - upper_share, upper_share)
    )
    return (below + np.roll(above, 1, axis=2)).astype(np.float32)


def cell_means(padded):
    luma, dx, dy = (plane[1:-1, 1:-1] for plane in (padded.astype(np.float32), *gradients(padded)))
    planes = cv2.magnitude(dx, dy), luma, luma * luma, dx * dx, dx * dy, dy * dy
    return np.array([block_means(plane, 8, 8) for plane in planes])


def densities(planes, peers):
    exponents = peers @ planes
    exponents -= np.square(planes).sum(axis=0) / 2
    exponents -= np.square(peers).sum(axis=1, keepdims=True) / 2
    return np.exp(exponents.clip(-20, out=exponents), out=exponents).mean(axis=0)


def nearest_centres(points, centres):
    """One product gives p.c - |c|^2 / 2, for as many points at a time as stay in the cache."""
    weights = np.vstack([centres.T, -np.square(centres).sum(axis=1) / 2])
    points = np.column_stack([points, np.ones(len(points), np.float32)])
    return np.concatenate([(points[at : at + 128] @ weights).argmax(axis=1) for at in range(0, len(points), 128)])


def direction_planes(dx, dy, unit_vectors):
    xs, ys = cv2.split(dx), cv2.split(dy)
    x, y, best = xs[0], ys[0], xs[0] ** 2 + ys[0] ** 2
    for other_x, other_y in zip(xs[1:], ys[1:], strict=True):
        square = other_x**2 + other_y**2
        is_stronger = (square > best).view(np.uint8)
        x, y, best = cv2.copyTo(other_x, is_stronger, x), cv2.copyTo(other_y, is_stronger, y), np.maximum(square, best)
    length = np.sqrt(best + 1e-12)
    cosines = (cv2.merge([x / length, y / length]).reshape(-1, 2) @ unit_vectors).clip(1e-3)
    return (cv2.pow(cosines, 9) * length.reshape(-1, 1)).reshape(*x.shape, 8)


def assemble(cells, step, descriptors):
    height, width, _ = descriptors.shape
    windows = sliding_window_view(cells, (10, 10), (0, 1))[step // 2 :: step, step // 2 :: step, :, ::3, ::3]
    result = np.empty_like(descriptors)
    for top in range(0, height, 8):  # bands stay in the cache
        band = windows[top : min(top + 8, height), :width].transpose(0, 1, 3, 4, 2).reshape(-1, width, 128)
        result[top : top + 8] = band * (255 / (np.sqrt(np.vecdot(band, band)) + 0.01))[..., None]
    return result


def halve(source, line, result):
    taps = np.array([1, 3, 3, 1], np.float32) / 8
    return cv2.sepFilter2D(source, -1, taps, taps, anchor=(1, 1), borderType=cv2.BORDER_REPLICATE)[::2, ::2].copy()


def fill_costs(first, second, centres, radius, cap, costs):
    """A match outside costs the median of all the others, where the kernel takes that of a sample."""
    steps = np.arange(-radius, radius + 1, dtype=np.int32)
    distances = np.stack([residuals(first, second, centres + np.array([dx, dy])) for dy in steps for dx in steps], 1)
    result = np.zeros_like(costs)
    result[: len(first), :, : first.shape[1]] = np.nan_to_num(distances, nan=np.nanmedian(distances.ravel()[::7]))
    return np.minimum(result, cap)


def pool(integral, boxes, means):
    steps, table = (np.arange(8) - 1) / 5, integral.reshape(-1, integral.shape[2])

    def edges(axis):
        places = ((boxes[:, axis, None] + boxes[:, axis + 2, None] * steps) / 2 + 0.5).astype(int)
        near = places[:, :-1].clip(0, integral.shape[1 - axis] - 2)
        return near, places[:, 1:].clip(near + 1, integral.shape[1 - axis] - 1)

    left, right = (xs[:, None] for xs in edges(0))
    top, bottom = (ys[..., None] for ys in edges(1))
    totals = table.take(bottom * integral.shape[1] + right, axis=0)
    totals -= table.take(bottom * integral.shape[1] + left, axis=0)
    totals -= table.take(top * integral.shape[1] + right, axis=0)
    totals += table.take(top * integral.shape[1] + left, axis=0)
    totals /= ((bottom - top) * (right - left)).astype(np.float32)[..., None]
    return totals.reshape(means.shape)


def intersections(first, second):
    """min(a, b) is (a + b - |a - b|) / 2."""
    faiss.omp_set_num_threads(1)  # the limit holds only for the thread that sets it
    distances = faiss.pairwise_distances(first, second, faiss.METRIC_L1)
    return (np.add.outer(first.sum(axis=1), second.sum(axis=1)) - distances) / 2
