import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from synthetic_images import make_test_image

import imgindex.cli

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def get_dataset(tmp_path_factory):
    """`get_dataset(name)` returns a public data set's directory. If it is missing, see skip_policy.py."""
    data_directory = Path(os.environ.get("IMGINDEX_TEST_DATA") or tmp_path_factory.mktemp("data"))

    def get_dataset_directory(name):
        if not (data_directory / name).is_dir():
            if not SHARED_DATA_DIRECTORY.is_dir():
                pytest.skip(f"the {name} images are not in $IMGINDEX_TEST_DATA or ../shared/data")
            subprocess.run(["bash", SHARED_DATA_DIRECTORY / "unpack", data_directory, name], check=True)
        return data_directory / name

    return get_dataset_directory


@pytest.fixture
def index(tmp_path):
    """An empty index that extracts features in the test's own process."""
    with imgindex.open(tmp_path / "index", "a", workers=0) as opened_index:
        yield opened_index


@pytest.fixture
def photo_directory(tmp_path):
    """A directory of twelve unrelated images, 00.png to 11.png."""
    directory = tmp_path / "photos"
    directory.mkdir()
    for seed in range(12):
        make_test_image(seed).save(directory / f"{seed:02}.png")
    return directory


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capfdbinary):
    """`run_cli("query", path)` runs the command in this process, on the `index` fixture's directory."""
    monkeypatch.setenv("IMGINDEX_INDEX", str(tmp_path / "index"))

    def run_command(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfdbinary.readouterr()
        status = imgindex.cli.run_command(
            [os.fsdecode(argument) if isinstance(argument, Path) else str(argument) for argument in arguments]
        )
        return CommandResult(
            status, *(stream.decode(errors="surrogateescape") for stream in capfdbinary.readouterr())
        )

    return run_command


@dataclass
class CommandResult:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return [json.loads(line) for line in self.stdout.splitlines()]
