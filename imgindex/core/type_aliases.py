"""Types of the public API's parameters."""

import os
from importlib import import_module
from typing import IO, TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from concurrent.futures import Executor as Executor

    from PIL.Image import Image as PillowImage
else:
    # A `type` statement is evaluated on demand, so `inspect.signature` works and start-up imports neither.
    type Executor = import_module("concurrent.futures").Executor
    type PillowImage = import_module("PIL.Image").Image

type ImageLike = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | PillowImage | np.ndarray
)

DendrogramName = Literal["visual", "semantic"]
MeasureName = Literal["auto", "copy", "layout", "regions", "semantic", "visual"]
OutlierMeasureName = Literal["auto", "semantic", "visual", "layout", "regions"]
OpenMode = Literal["r", "a", "r+"]
OnDuplicate = Literal["add", "skip", "raise"]
OnError = Literal["raise", "report"]
