import pytest
from embedding_models import write_tiny_checkpoint

from imgindex.features.embedding import prepare_model


@pytest.fixture
def model_cache(tmp_path, monkeypatch):
    """An empty model cache, in place of the user's."""
    monkeypatch.setenv("IMGINDEX_MODEL_CACHE", str(tmp_path / "models"))
    return tmp_path / "models"


@pytest.fixture
def checkpoint_directory(tmp_path, model_cache):
    """A tiny checkpoint that is not prepared yet."""
    return write_tiny_checkpoint(tmp_path / "checkpoint")


@pytest.fixture
def tiny_model(checkpoint_directory):
    """The name of the prepared tiny checkpoint."""
    return prepare_model(checkpoint_directory).name
