"""The manual's length, and that whatever it points to, or points to it, exists."""

import re

import pytest
from helpers import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = sorted({*ROOT.glob("*.md"), *MANUAL})
PRODUCT = [
    *ROOT.glob("*.py"),
    *(file for name in ("trueloop", "tasks", "strategies") for file in ROOT.glob(f"{name}/**/*.py")),
]
TOOLS = [ROOT / "Makefile", *ROOT.glob("*.mk"), *ROOT.glob("examples/*.*"), *ROOT.glob("benchmarks/*.py")]


def read(file):
    return file.read_text("utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def links(page):
    """Each as its file, and its anchor if it has one."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def test_the_manual_has_at_most_20000_words():
    assert sum(len(read(page).split()) for page in MANUAL) <= 20_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), (target.name, anchor)


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in MANUAL[1:]} <= {target for target, _ in links(ROOT / "README.md")}


def test_the_pages_and_examples_that_the_source_names_exist():
    pattern = r"\b(docs/[\w-]+\.md|examples/\w+\.py)(?:#([\w-]+))?"
    named = [(file.name, *each) for file in [*PRODUCT, *TOOLS, *MANUAL] for each in re.findall(pattern, read(file))]
    assert named
    for file, target, anchor in named:
        assert (ROOT / target).exists(), (file, target)
        assert not anchor or anchor in anchors(ROOT / target), (file, target, anchor)


def test_the_flags_that_the_manual_names_exist():
    source = "\n".join(read(file) for file in [*PRODUCT, *TOOLS])
    fields = {name.replace("_", "-") for name in re.findall(r"^    (\w+): ", source, re.MULTILINE)}
    known = fields | set(re.findall(r"add_argument\(\s*\"--([\w-]+)", source)) | {"help", "cpu"}  # the launcher's --cpu
    # The launcher's other options have underscores.
    named = {flag for page in MANUAL for flag in re.findall(r"`--([a-z0-9-]+)[` ]", prose(page))}
    assert named and not named - known
