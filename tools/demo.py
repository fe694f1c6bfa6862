"""Install imgindex, index some photos in a temporary index, and print a ranked query."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from environment import ROOT, install_project

WRITE_SAMPLES_SCRIPT = (
    "import pathlib, sys, sample_photos; print(sample_photos.write_sample_photos(pathlib.Path(sys.argv[1])))"
)


def main() -> None:
    """Install the project, add the images to a temporary index, and run one query."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", nargs="?", type=Path, help="your photos; by default scikit-image's free samples"
    )
    parser.add_argument(
        "query", nargs="?", type=Path, help="the image to search for; by default the first photo"
    )
    options = parser.parse_args()
    bin_directory = install_project("samples")

    def run_imgindex(*arguments: object) -> None:
        """Print and run the imgindex command line `arguments` on the temporary index."""
        print(f"\n$ imgindex {shlex.join(map(str, arguments))}", flush=True)
        subprocess.run([bin_directory / "imgindex", *map(str, arguments), "-i", index], check=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        index, image_directory, query = Path(temporary_directory, "index"), options.directory, options.query
        if image_directory is None:
            image_directory = Path(temporary_directory, "photos")
            query = subprocess.check_output(
                [bin_directory / "python", "-c", WRITE_SAMPLES_SCRIPT, image_directory],
                cwd=ROOT / "tools",
                text=True,
            ).strip()
        run_imgindex("add", image_directory)
        if query is None:
            keys = subprocess.check_output([bin_directory / "imgindex", "list", "-0", "-i", index])
            query = keys.split(b"\0")[0].decode(errors="surrogateescape") or sys.exit(
                f"{image_directory} holds no images"
            )
        run_imgindex("query", query)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
