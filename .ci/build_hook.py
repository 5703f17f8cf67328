"""Builds the wheel's modules, with datasets.py and evaluate.py renamed to dg_datasets and dg_evaluate.

Hugging Face's packages own the plain names in site-packages. The checkout keeps its plain imports, and the wheel's
copies are rewritten here. An editable install cannot put the checkout on the path, because that would expose the plain
names. It gets stubs that read and rewrite the checkout's files on import; a new file needs a new install.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

RENAMED_FILES = {
    "datasets.py": "dg_datasets.py",
    "evaluate.py": "dg_evaluate.py",
    "examples/dg_detr.py": "dg_detr.py",
    "experiments/study.py": "dg_study.py",
}
SUBSTITUTIONS = [
    (r"(?m)^( *)import (datasets|evaluate)\b", r"\1import dg_\2 as \2"),
    (r"(?m)^( *)from (datasets|evaluate) import", r"\1from dg_\2 import"),
    (r"(?m)^sys\.path\.insert.*", ""),
]
EDITABLE_STUB = """import functools as _functools, pathlib as _pathlib, re as _re
__file__ = {path!r}
_source = _pathlib.Path(__file__).read_text("utf-8")
exec(compile(_functools.reduce(lambda text, pair: _re.sub(*pair, text), {substitutions!r}, _source), __file__, "exec"))
"""


class RenameModules(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self.copies = tempfile.TemporaryDirectory()
        patterns = ["dg_*.py", *RENAMED_FILES, "dg_support/**/*.py", "dg_support/**/*.html"]
        for path in (path for pattern in patterns for path in root.glob(pattern)):
            text = path.read_text(encoding="utf-8")
            if path.suffix == ".py" and version == "editable":
                text = EDITABLE_STUB.format(path=str(path), substitutions=SUBSTITUTIONS)
            elif path.suffix == ".py":
                for pattern, replacement in SUBSTITUTIONS:
                    text = re.sub(pattern, replacement, text)
            name = path.relative_to(root).as_posix()
            name = RENAMED_FILES.get(name, name)
            copy = Path(self.copies.name, name)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, encoding="utf-8")
            build_data["force_include"][str(copy)] = name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.copies.cleanup()
