"""Neighbours, a 2-D layout and clusters of a bounded sample of features, for checks and plots.

It is plain NumPy, so that `eval` and `report` load neither torch nor FAISS.
"""

import numpy as np

_LAYOUT_NEIGHBOURS = 10
_LAYOUT_SPACING = 0.8  # closer neighbours repel, so that dots do not hide each other
_LAYOUT_STEPS = 200
_LAYOUT_REPULSIONS = 24
_MAX_CLUSTERED = 1_000
_MAX_CLUSTERS = 24
_MIN_MEAN_CLUSTER_SIZE = 4


def sample_rows(count: int, limit: int) -> np.ndarray:
    """At most `limit` of `count` positions, in a random order that is the same every time."""
    return np.random.default_rng(0).choice(count, min(count, limit), replace=False)


def unit_rows(features: np.ndarray) -> np.ndarray:
    features = np.asarray(features, dtype=np.float32)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


def nearest_neighbours(points: np.ndarray, count: int, first: int | None = None) -> np.ndarray:
    """(first, up to `count`): the closest other unit vectors to each of the first few."""
    similarity = points[:first] @ points.T
    probes = np.arange(len(similarity))
    similarity[probes, probes] = -np.inf
    neighbours = np.empty((len(probes), min(count, len(points) - 1)), dtype=np.int64)
    for column in neighbours.T:  # for so few neighbours, several times faster than a partition
        column[:] = similarity.argmax(axis=1)
        similarity[probes, column] = -np.inf
    return neighbours


def layout(features: np.ndarray) -> np.ndarray:
    """(n, 2) from 0 to 1, with similar images close. The columns are principal components.

    As in UMAP, neighbours attract and random pairs repel. Importing and running scikit-learn's
    t-SNE would take several times as long as all the rest of the report.
    """
    points, random = unit_rows(features), np.random.default_rng(0)
    count = len(points)
    neighbours = nearest_neighbours(points, _LAYOUT_NEIGHBOURS)
    # A position is a complex number, so that one array operation moves both coordinates.
    jitter = random.normal(size=(count, 2)) @ [0.1, 0.1j]
    position = (10 * points[:, 0] + 10j * points[:, min(1, points.shape[1] - 1)] + jitter).astype(
        np.complex64
    )
    for rate in np.linspace(0.5, 0.02, _LAYOUT_STEPS).tolist():
        towards = position[neighbours] - position[:, None]
        distance = np.abs(towards)
        pull = towards * (1 - _LAYOUT_SPACING / (distance + 0.3)) / (1 + distance**2)
        away = position[:, None] - position[random.integers(count, size=_LAYOUT_REPULSIONS)]
        squared = np.abs(away) ** 2
        push = away / ((0.1 + squared) * (1 + squared))
        position += rate * (0.5 * pull.sum(axis=1) + push.sum(axis=1))
    plane = np.column_stack([position.real, position.imag])
    return (plane - plane.min(axis=0) + 0.5) / (np.ptp(plane, axis=0) + 1)


def clusters(features: np.ndarray) -> list[np.ndarray]:
    """Groups of rows, largest first, each from its most typical row to its least.

    Ward's tree of a sample is cut where the silhouette is best; every row then joins the nearest
    centre.
    """
    points = unit_rows(features)
    sample = points[sample_rows(len(points), _MAX_CLUSTERED)]
    membership = np.ones((len(sample), 1), dtype=np.float32)
    if (most := min(_MAX_CLUSTERS, len(sample) // _MIN_MEAN_CLUSTER_SIZE)) >= 2:
        from scipy.cluster.hierarchy import fcluster, linkage

        tree = linkage(sample, "ward")
        cuts = [fcluster(tree, count, "maxclust") for count in range(2, most + 1)]
        memberships = [(cut[:, None] == np.unique(cut)).astype(np.float32) for cut in cuts]
        membership = max(memberships, key=lambda members: _silhouette(sample, members))
    similarity = points @ unit_rows(membership.T @ sample).T
    typical_first = np.argsort(-similarity.max(axis=1), kind="stable")
    nearest = similarity.argmax(axis=1)[typical_first]
    groups = [typical_first[nearest == group] for group in range(membership.shape[1])]
    return sorted(filter(len, groups), key=len, reverse=True)


def _silhouette(points: np.ndarray, membership: np.ndarray) -> float:
    """In cosine distance, whose mean over a cluster needs only the cluster's sum."""
    sizes, is_member = membership.sum(axis=0), membership > 0
    totals = sizes - points @ (membership.T @ points).T
    own_size = membership @ sizes
    own = totals[is_member] / np.maximum(own_size - 1, 1)
    other = np.where(is_member, 2, totals / sizes).min(axis=1)
    return float(np.mean((own_size > 1) * (other - own) / (np.maximum(own, other) + 1e-6)))
