import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import tropism
from tropism.kernels import jit

PACKAGE = Path(tropism.__file__).parent
COMPILERS = {"exact", "kernel", "lean", "reduction", "addressed", "inlined", "exact_lean", "exact_inlined"}
CALL = """
from tropism.kernels.members import draw
print(draw(1, 2, False), sum(draw.stats.cache_hits.values()))
"""


def test_a_kernel_is_loaded_from_disk_until_a_function_in_another_file_changes(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "tropism", ignore=shutil.ignore_patterns("__pycache__"))

    def call():
        variables = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
        options = {"cwd": tmp_path, "env": variables | {"PYTHONPATH": str(tmp_path)}, "text": True}
        return subprocess.check_output([sys.executable, "-B", "-c", CALL], **options).split()

    (first, hits), (again, later_hits) = call(), call()
    files = len(list(copy.rglob("*.nbi")))
    assert (again, hits, later_hits) == (first, "0", "1")
    noise = copy / "kernels" / "noise.py"
    noise.write_text(noise.read_text().replace("0x9E3779B97F4A7C15", "0x9E3779B97F4A7C17"))
    assert call()[0] != first
    assert len(list(copy.rglob("*.nbi"))) == files


def test_the_digest_covers_every_kernel_and_all_that_it_uses():
    needed = set()
    for path in PACKAGE.rglob("*.py"):
        tree, homes = ast.parse(path.read_text(encoding="utf-8")), {}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tropism"):
                folder = PACKAGE.parent.joinpath(*node.module.split("."))
                for name in node.names:
                    home = folder / f"{name.name}.py" if folder.is_dir() else folder.with_suffix(".py")
                    homes[name.asname or name.name] = home
        for node in ast.walk(tree):
            compilers = [*getattr(node, "decorator_list", ()), getattr(node, "func", None)]
            if any(getattr(compiler, "id", None) in COMPILERS & homes.keys() for compiler in compilers):
                code = node.body if isinstance(node, ast.FunctionDef) else node.args
                names = {part.id for line in code for part in ast.walk(line) if isinstance(part, ast.Name)}
                needed |= {path, *(homes[name] for name in names & homes.keys())}
    assert len(needed) > 10
    assert needed - set(jit.SOURCES) == set()
