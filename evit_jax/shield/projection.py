"""A linear map to smaller embeddings, and its file."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from evit_base.atomic import PRIVATE, atomic_file
from evit_jax.errors import EvitError
from evit_jax.shield.vectors import Vectors, as_vectors

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
METADATA_KEY = "evit_projection"


@dataclass(frozen=True)
class Projection:
    """(unit vector - `mean`) @ `weights`, whose every prefix is a smaller embedding.

    `origin` is that of the embeddings that it was fitted on.
    """

    mean: Float[np.ndarray, " wide"]
    weights: Float[np.ndarray, "wide dim"]
    origin: dict[str, str]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.mean.tobytes() + self.weights.tobytes()).hexdigest()[:16]

    def apply(self, vectors: Vectors, dim: int | None = None) -> Vectors:
        """Unit vectors of the first `dim` outputs, by default all of them."""
        wide, most = self.weights.shape
        if vectors.dim != wide:
            raise EvitError(
                f"{vectors.name} has {vectors.dim} dimensions and the projection takes {wide}: "
                "use a projection fitted on embeddings like these"
            )
        if dim is not None and not 1 <= dim <= most:
            raise EvitError(
                f"the projection gives at most {most} dimensions, not {dim}: choose from 1 to {most}"
            )
        if any(vectors.origin.get(part, value) != value for part, value in self.origin.items()):
            raise EvitError(f"{vectors.name} is from another model than the projection: fit a new one on it")
        metadata = vectors.origin | {"projection": self.fingerprint}
        # The rows stay as they are, and so does which of them the model was trained on.
        metadata |= {name: value for name, value in vectors.metadata.items() if name == "trained_on"}
        return as_vectors(
            (vectors.unit - self.mean) @ self.weights[:, :dim], vectors.ids, metadata, vectors.name
        )

    def save(self, path: str | Path) -> None:
        """Only its owner may read the file: a projection shows what the embeddings were mostly of."""
        note = json.dumps({"version": FORMAT_VERSION, "origin": self.origin, "fingerprint": self.fingerprint})
        arrays = {"mean": self.mean, "weights": np.ascontiguousarray(self.weights)}
        with atomic_file(Path(path), mode=PRIVATE) as file:
            file.write(safetensors.numpy.save(arrays, {METADATA_KEY: note}))


def check_dim(vectors: Vectors, dim: int) -> None:
    if not 1 <= dim <= vectors.dim:
        raise EvitError(
            f"{vectors.name} has {vectors.dim} dimensions, so it cannot give {dim}: "
            f"choose from 1 to {vectors.dim}"
        )


def principal_projection(vectors: Vectors, dim: int) -> Projection:
    """Keeps the `dim` directions in which the vectors are longest, and needs no labels.

    It neither centres nor whitens. Words lie in another cone than photos, so words less the photos' mean
    would all point away from that mean, and find much the same photos.
    """
    check_dim(vectors, dim)
    if len(vectors.ids) < 2 * dim:
        logger.warning(
            "warning: %d dimensions are fitted on only %d rows, so they will suit later additions badly",
            *(dim, len(vectors.ids)),
        )
    energies, directions = np.linalg.eigh((vectors.unit.T @ vectors.unit).astype(np.float64))
    kept = 100 * energies[-dim:].sum() / energies.sum()
    logger.info("%d of %d dimensions keep %.1f%% of the squared length", dim, vectors.dim, kept)
    weights = np.ascontiguousarray(directions[:, ::-1][:, :dim], np.float32)
    return Projection(np.zeros(vectors.dim, np.float32), weights, vectors.origin)


def load_projection(path: str | Path) -> Projection:
    Path(path).open("rb").close()
    damaged = EvitError(
        f"{path} is cut, damaged or not a projection: make it again with evit shield compress"
    )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            note = json.loads(file.metadata()[METADATA_KEY])
            if note["version"] > FORMAT_VERSION:
                raise EvitError(
                    f"{path} has projection format {note['version']}, newer than {FORMAT_VERSION}: "
                    "upgrade evit-jax"
                )
            projection = Projection(file.get_tensor("mean"), file.get_tensor("weights"), note["origin"])
            intact = note["fingerprint"] == projection.fingerprint
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise damaged from error
    if not intact:
        raise damaged
    return projection
