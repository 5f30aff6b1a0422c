"""Sphinx settings. The pages live in doc/, and ``make html`` builds them."""

import doctest
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "doc/_tools"))

warnings.filterwarnings("ignore", module="sphinx_autodoc_typehints")  # Its use of Sphinx 9.

project = "rowmark"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.doctest",
    "sphinx_autodoc_typehints",
    "sphinx_copybutton",
    "blocks",
    "charts",
    "llms",
    "sandbox",
]
exclude_patterns = ["_*"]
myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
always_use_bars_union = True
# The build works offline, so it can't link to other projects' types.
nitpick_ignore_regex = [
    ("py:.*", r"(collections\.abc|datetime|os|pyarrow|ray|typing)\..*"),
    ("py:.*", r"bool|float|int|list|str|None|Ellipsis|KeyboardInterrupt|SystemExit"),
]

# Sphinx's default would accept any message for an exception.
doctest_default_flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
doctest_global_setup = "import sandbox; sandbox.enter(); __name__ = '__main__'"

html_theme = "furo"
html_title = "rowmark"
html_static_path = ["doc/_static"]
html_css_files = ["site.css"]
html_show_copyright = False
copybutton_selector = "div:not(.fragile, .highlight-none) > div.highlight > pre"
