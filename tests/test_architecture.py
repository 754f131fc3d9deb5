"""docs/architecture.md describes the source as it is."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
CORE = ROOT / "core" / "optap"


@pytest.mark.parametrize("package", ["core/optap/", "plugins/optap_plugins/"])
def test_the_table_of_a_package_lists_its_folders(package):
    table = PAGE.partition(f"| In `{package}` |")[2].partition("\n\n")[0]
    listed = re.findall(r"^\| `(.+?)`", table, re.MULTILINE)
    assert [name for name in listed if not (ROOT / package / name).exists()] == []
    assert {f"{file.parent.name}/" for file in (ROOT / package).glob("*/__init__.py")} <= set(listed)


def test_the_files_that_it_names_exist():
    files = re.findall(r"`(\w+/[\w/]+\.py)`", PAGE)
    assert len(files) > 20
    assert [file for file in files if not ((CORE / file).is_file() or (ROOT / file).is_file())] == []


def test_the_reading_path_is_about_as_long_as_it_says():
    section = PAGE.partition("## A reading path")[2].partition("\n## ")[0]
    files = re.findall(r"^\| `(.+?)` \|", section, re.MULTILINE)
    real = sum(len((CORE / file).read_text("utf-8").splitlines()) for file in files)
    stated = int(re.search(r"about ([\d,]+) lines", section)[1].replace(",", ""))
    assert stated == pytest.approx(real, abs=100)
    assert 2_500 < real < 3_400
