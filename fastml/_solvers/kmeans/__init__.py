"""k-means: starts, Lloyd's iterations and mini-batches."""

from fastml._solvers.kmeans.labelling import nearest_labels
from fastml._solvers.kmeans.lloyd import lloyd
from fastml._solvers.kmeans.starts import random_centers, seed_centers

__all__ = ["lloyd", "nearest_labels", "random_centers", "seed_centers"]
