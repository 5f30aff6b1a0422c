"""Save paragraphs from the standard library's docstrings as paragraphs.jsonl."""

import ast
import json
import sysconfig
from itertools import islice
from pathlib import Path


def paragraphs():
    library = Path(sysconfig.get_path("stdlib"))
    packages = ["asyncio", "email", "http", "importlib", "logging", "unittest", "urllib"]
    paths = [path for folder in [".", *packages] for path in (library / folder).glob("*.py")]
    for path in sorted(paths):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                for text in (ast.get_docstring(node) or "").split("\n\n"):
                    if len(text.split()) >= 10 and ">>>" not in text:
                        yield str(path.relative_to(library)), " ".join(text.split())


def save(count):
    with open("paragraphs.jsonl", "w") as file:
        for number, (module, text) in enumerate(islice(paragraphs(), count)):
            print(json.dumps({"id": number, "module": module, "text": text}), file=file)


if __name__ == "__main__" and not Path("paragraphs.jsonl").exists():
    save(600)
