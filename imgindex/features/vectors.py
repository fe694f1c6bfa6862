"""The vector column group: each image's semantic vector, quantized to two bytes per component.

A vector is scaled to unit length and rotated. Its "code" is that in steps of a fixed size, which is precise
enough to cluster and to shortlist. Its "residual" is the code's error, in steps of the vector's own.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from imgindex.core.errors import Error, MissingExtraError, ModelError, UsageError
from imgindex.features.column_groups import COLUMN_GROUPS, ColumnGroup, Parameters
from imgindex.features.extraction import SourceImage
from imgindex.features.record import Records

MAX_VECTOR_WIDTH = 4096
MIN_NORM, MAX_NORM = 1e-30, 1e30  # a norm is stored as a float32
WORD_WIDTH = 64  # a code's width is a multiple of this
ZERO_BYTE = 128  # the stored value of 0, in a code and in a residual
STEPS_PER_SIGMA = 25.6  # a code spans 5 standard deviations each way, and the residual holds any excess
RESIDUAL_STEP, RESIDUAL_NORM, VECTOR_NORM = range(3)  # the items of "scales"; the first two in code steps

Vectors = NDArray[np.float32]


class VectorModel(NamedTuple):
    """The source of an index's vectors, as its manifest records it."""

    name: str
    width: int
    fingerprint: str | None = None  # of the weights; None if only the user can supply vectors

    def to_parameters(self) -> Parameters:
        """Return the column group's parameters, whose keys are part of the format."""
        return {"model": self.name, "width": self.width, "fingerprint": self.fingerprint}

    @classmethod
    def from_parameters(cls, parameters: Parameters) -> Self:
        """Return the instance for `parameters`, which `to_parameters` produced."""
        return cls(parameters["model"], parameters["width"], parameters["fingerprint"])

    def find_problem(self) -> Error | None:
        """Return why this model cannot run here, or None if it can. It loads and downloads nothing."""
        from imgindex.features import embedding

        try:
            embedding.check_model(self.name, self._require_fingerprint())
        except (MissingExtraError, ModelError, UsageError) as error:
            return error
        return None

    def encode_image(self, image: SourceImage) -> Vectors:
        """Return the (width,) unit vector of `image`."""
        from imgindex.features import embedding

        fingerprint = self._require_fingerprint()
        encoder = embedding.load_image_encoder(self.name)
        embedding.check_fingerprint(encoder.info, fingerprint)
        return encoder.encode_images(image.decode_pixels(encoder.input_side)[None])[0]

    def encode_text(self, text: str) -> Vectors:
        """Return the (width,) unit vector of `text`."""
        from imgindex.features import embedding

        fingerprint = self._require_fingerprint()
        encoder = embedding.load_text_encoder(self.name)
        embedding.check_fingerprint(encoder.info, fingerprint)
        return encoder.encode_texts([text])[0]

    def _require_fingerprint(self) -> str:
        """Return `fingerprint`, or raise `UsageError` if only the user can supply vectors."""
        if self.fingerprint is None:
            raise UsageError(
                f"the index's vectors were supplied from {self.name!r}, so it has no model to run: query "
                "with vector=, or run `imgindex embed --model` with that name if it is a SigLIP model"
            )
        return self.fingerprint


def compute_code_width(width: int) -> int:
    """Return the number of bytes in the code of a vector with `width` components."""
    return WORD_WIDTH * math.ceil(width / WORD_WIDTH)


def compute_code_scale(code_width: int) -> float:
    """Return the length of a unit vector in the steps of a code of `code_width` bytes."""
    return STEPS_PER_SIGMA * math.sqrt(code_width)


def _make_columns(parameters: Parameters) -> np.dtype[np.void]:
    """Return the columns of the group with `parameters`."""
    shape = (compute_code_width(parameters["width"]),)
    return np.dtype([("code", "u1", shape), ("residual", "u1", shape), ("scales", "<f4", (3,))])


def make_vector_columns(vector: Vectors) -> dict[str, NDArray[Any]]:
    """Return each column's value, by name, for the one (width,) `vector`."""
    return {name: values[0] for name, values in quantize_vectors(vector[None]).items()}


def _compute_columns(image: SourceImage, parameters: Parameters) -> dict[str, NDArray[Any]]:
    """Return the columns of the vector of `image`, from the model in `parameters`."""
    return make_vector_columns(VectorModel.from_parameters(parameters).encode_image(image))


def _can_run_model(parameters: Parameters) -> bool:
    """Return whether the model in `parameters` can run here."""
    model = VectorModel.from_parameters(parameters)
    return model.fingerprint is not None and model.find_problem() is None


VECTOR_GROUP = ColumnGroup("vectors", 1, _make_columns, _compute_columns, _can_run_model)
COLUMN_GROUPS.append(VECTOR_GROUP)


def convert_to_array(values: ArrayLike, name: str) -> NDArray[Any]:
    """Return `values` as an array of real numbers, or raise `UsageError` for the parameter `name`."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise UsageError(f"{name} must be an array of real numbers, got dtype {array.dtype}")
    return array


def compute_norms(vectors: NDArray[Any]) -> NDArray[np.float64]:
    """Return the L2 norms of (n, width) `vectors`, without a float64 copy of them."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64, casting="same_kind"))


def check_vector(vector: NDArray[Any], name: str) -> None:
    """Raise `UsageError`, calling it `name`, unless (width,) `vector` has a direction and a storable norm."""
    if len(invalid_indices := np.flatnonzero(~np.isfinite(vector))):
        index = invalid_indices[0]
        raise UsageError(f"{name} must be finite, but its component {index} is {vector[index]}")
    if not vector.any():
        raise UsageError(f"{name} is all zeros, so it has no cosine distance: omit it")
    if not MIN_NORM <= (norm := compute_norms(vector[None])[0]) <= MAX_NORM:
        raise UsageError(f"{name} must have a norm from {MIN_NORM} to {MAX_NORM}, got {norm:g}: rescale it")


def quantize_vectors(vectors: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Return each column's values, by name, for (n, width) `vectors` that pass `check_vector`."""
    from imgindex.features.vector_rotation import make_rotation, rotate_vectors

    code_width, norms = compute_code_width(vectors.shape[1]), compute_norms(vectors)
    values = np.zeros((len(vectors), code_width), np.float32)
    values[:, : vectors.shape[1]] = vectors * (compute_code_scale(code_width) / norms[:, None])
    rotate_vectors(values, *make_rotation(code_width))
    codes = np.rint(values).clip(-ZERO_BYTE, ZERO_BYTE - 1)
    values -= codes
    steps = np.abs(values).max(axis=1, initial=0.25) / (ZERO_BYTE - 1)  # `initial` avoids a step of 0
    residuals = np.rint(values / steps[:, None])
    return {
        "code": (codes + ZERO_BYTE).astype(np.uint8),
        "residual": (residuals + ZERO_BYTE).astype(np.uint8),
        "scales": np.column_stack([steps, steps * np.linalg.norm(residuals, axis=1), norms]),
    }


def dequantize_vectors(columns: Records | dict[str, NDArray[Any]], width: int, normalize: bool) -> Vectors:
    """Return the (n, `width`) vectors that `columns` hold: of unit length if `normalize`, else as given."""
    from imgindex.features.vector_rotation import make_rotation, unrotate_vectors

    code_width, scales = compute_code_width(width), columns["scales"]
    values = columns["residual"].astype(np.float32) - ZERO_BYTE
    values *= scales[:, RESIDUAL_STEP, None]
    values += columns["code"].astype(np.float32) - ZERO_BYTE
    unrotate_vectors(values, *make_rotation(code_width))
    vectors = values[:, :width] / np.float32(compute_code_scale(code_width))
    return vectors if normalize else vectors * scales[:, VECTOR_NORM, None]
