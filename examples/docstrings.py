"""Writes docstrings.csv, a table with a text column: which of Python's packages says this?"""

import ast
import sysconfig
from pathlib import Path

import pandas as pd

rows = [
    {"text": text, "package": package}
    for package in ("asyncio", "email", "logging", "unittest")
    for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    for node in ast.walk(ast.parse(file.read_bytes()))
    if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node))
]
pd.DataFrame(rows).drop_duplicates("text").to_csv("docstrings.csv", index=False)
