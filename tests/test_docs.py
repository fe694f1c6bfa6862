import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from PIL import ImageOps
from synthetic_images import make_test_image

import imgindex
from imgindex.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL_TEXT = "\n".join(page.read_text() for page in PAGES)


def read_examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_example(tmp_path):
    """Runs an example beside a directory `photos`, and `query.jpg`, an edited copy of 3.jpg there."""
    (tmp_path / "photos").mkdir()
    for seed in range(8):
        make_test_image(seed, (384, 256)).save(tmp_path / "photos" / f"{seed}.jpg")
    ImageOps.mirror(make_test_image(3, (384, 256)).crop((20, 10, 370, 240))).save(tmp_path / "query.jpg")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"IMGINDEX_INDEX": str(tmp_path / "photos.index"), "PATH": path}
    return lambda *command: subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


def test_the_library_examples_run(run_example):
    outputs = [
        run_example(sys.executable, "-c", example) for example in read_examples("docs/library.md", "python")
    ]
    assert outputs[0] == "that is the photo of 3\n"


def test_the_readme_example_runs(run_example):
    (example,) = read_examples("README.md", "python")
    assert re.match(r"copy .*/3\.jpg\n", run_example(sys.executable, "-c", example))


def test_the_command_examples_run(run_example, tmp_path):
    (example,) = read_examples("docs/commands.md", "sh")
    assert re.search(r"query.jpg\t1\t.*/3\.jpg\t0\.\d+\tcopy", run_example("bash", "-ec", example))
    assert (tmp_path / "safe.index").is_dir()


def test_the_photo_library_recipe_runs(run_example, tmp_path):
    shutil.copy(tmp_path / "photos/0.jpg", tmp_path / "photos/0 copy.jpg")
    (tmp_path / "card").mkdir()
    shutil.copy(tmp_path / "query.jpg", tmp_path / "card")
    make_test_image(50).save(tmp_path / "card/new.jpg")
    (recipe,) = read_examples("docs/recipes.md", "sh")
    assert re.findall(r"card/(.*)", run_example("bash", "-ec", recipe)) == ["new.jpg"]
    assert [path.name for path in (tmp_path / "removed").rglob("*.jpg")] == ["0 copy.jpg"]


def test_the_training_set_recipe_runs(run_example, tmp_path):
    for name in ("query.jpg", "query2.jpg"):
        shutil.copy(tmp_path / "query.jpg", tmp_path / "photos" / name)
    run_example(sys.executable, "-c", read_examples("docs/recipes.md", "python")[0])
    with imgindex.open(tmp_path / "training.index") as index:
        split_by_name = {Path(entry.key).stem: entry.metadata["split"] for entry in index.list()}
    assert len(split_by_name) == 9 and set(split_by_name.values()) == {"train", "test"}
    assert split_by_name["query"] == split_by_name["3"]


def test_the_service_recipe_runs(run_example):
    lines = run_example(sys.executable, "-c", read_examples("docs/recipes.md", "python")[1]).splitlines()
    assert lines[0].startswith("(200, [{'id': '3', 'relation': 'copy'}") and lines[1].startswith("(400, ")


def test_the_format_page_example_reads_an_index(run_example, tmp_path):
    with imgindex.open(tmp_path / "photos.index", "a", workers=0) as index:
        index.add(tmp_path / "photos")
        expected = [f"{key} {index.signature(key).pyramid[0][0, 0].tolist()}" for key in index.keys()]  # noqa: SIM118
    (reader,) = read_examples("docs/format.md", "python")
    assert run_example(sys.executable, "-c", reader).splitlines() == expected


@pytest.mark.parametrize(("name", "command"), typer.main.get_command(app).commands.items())
def test_every_command_and_option_is_documented(name, command):
    assert f"\n## {name}\n" in (ROOT / "docs/commands.md").read_text()
    for part in [command, *getattr(command, "commands", {}).values()]:
        options = [parameter.opts[0] for parameter in part.params if parameter.opts[0].startswith("-")]
        assert [option for option in options if not re.search(rf"[` ]{option}\b", MANUAL_TEXT)] == []


def test_every_public_call_and_error_is_documented():
    page = (ROOT / "docs/library.md").read_text()
    calls = [f"`{name}(" for name in dir(imgindex.Index) if not name.startswith("_")]
    errors = [name for name in imgindex.__all__ if name.endswith("Error")]
    assert [name for name in calls + errors if name not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
