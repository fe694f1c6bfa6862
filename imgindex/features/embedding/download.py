"""Downloads a checkpoint from Hugging Face. This is the only module that uses the network."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from tqdm import tqdm

from imgindex.core.errors import Error, ModelError, UsageError
from imgindex.core.progress import Progress, ProgressCallback
from imgindex.features.embedding.checkpoint import CONFIG_FILES, read_config, select_files

MEGABYTE = 1_000_000


def download_checkpoint(name: str, directory: Path, progress: ProgressCallback) -> None:
    """Download the files that model `name` needs into `directory`, and report megabytes to `progress`.

    Files that an interrupted call completed are reused. The caller must hold the model's lock.
    """
    for path in directory.rglob("*.incomplete"):  # left by a killed process, and not resumable
        path.unlink()
    try:
        _download_files(name, directory, progress)
    except Error:
        raise
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise UsageError(
            f"model must be a directory or the name of an accessible model on Hugging Face, got {name!r}"
        ) from error
    except Exception as error:  # the client's HTTP and Xet backends share no base class
        raise ModelError(
            f"cannot download model {name!r} ({error}): check the network connection and the free space in "
            f"{directory.parent} and run `imgindex embed` again, or pass --model a directory that holds it"
        ) from error


def _download_files(name: str, directory: Path, progress: ProgressCallback) -> None:
    """Download one revision of model `name` into `directory`, checking its architecture first."""
    api = HfApi()
    repository = api.model_info(name, files_metadata=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    size_by_file = {file.rfilename: file.size or 0 for file in repository.siblings or []}
    file_names = select_files(name, size_by_file)
    total_bytes, completed_bytes = sum(size_by_file[item] for item in file_names), 0
    logging.getLogger("imgindex").info(
        "Downloading %s from Hugging Face: %s MB", name, f"{total_bytes / MEGABYTE:,.0f}"
    )

    def report_bytes(byte_count: float) -> None:
        """Report that `byte_count` bytes of all the files have arrived."""
        progress(Progress("downloading (MB)", round(byte_count / MEGABYTE), round(total_bytes / MEGABYTE)))

    class ProgressAdapter(tqdm):
        """A hidden progress bar, through which the client reports one file's bytes."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})

        def update(self, n: float | None = 1) -> None:
            """Count `n` more bytes."""
            self.n += n or 0
            report_bytes(completed_bytes + self.n)

        def update_transfer(self, byte_count: int) -> None:
            """Ignore the network's `byte_count`. Without this method, Xet counts it on a second bar."""

        def set_transfer_postfix_str(self, text: str, refresh: bool) -> None:
            """Ignore the `text` of the transfer rate, and `refresh`."""

    for file_name in file_names:
        api.hf_hub_download(
            name, file_name, revision=repository.sha, local_dir=directory, tqdm_class=ProgressAdapter
        )
        completed_bytes += size_by_file[file_name]
        report_bytes(completed_bytes)
        if file_name == CONFIG_FILES[-1]:
            read_config(name, directory)
