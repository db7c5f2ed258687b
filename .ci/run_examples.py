"""Run the example scripts, the notebooks and the manual's Python blocks.

Each file gets its own process and an empty directory. Name files to run only those. They need the
`dev` and `examples` extras, and examples/embeddings.py downloads a model on its first run.
"""

import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).resolve().parent.parent
PATTERNS = ("README.md", "docs/*.md", "examples/*.py", "notebooks/*.ipynb")
PYTHON_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
TIMEOUT_SECONDS = 900


def extract_script(page: str) -> str:
    """Join a page's Python blocks, each at its own line so that tracebacks point into the page."""
    script = ""
    for block in PYTHON_BLOCK.finditer(page):
        script += "\n" * (page.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


def run_example(path: Path, directory: Path) -> bool:
    """Run a script, notebook or page in ``directory``, and return whether it succeeded."""
    if path.suffix == ".ipynb":
        try:
            nbclient.execute(nbformat.read(path, 4), cwd=str(directory), timeout=TIMEOUT_SECONDS)
        except nbclient.exceptions.CellExecutionError as error:
            print(error, file=sys.stderr)
            return False
        return True
    script = path
    if path.suffix == ".md":
        script = directory / f"{path.name}.py"
        script.write_text(extract_script(path.read_text("utf-8")), "utf-8")
    command = [sys.executable, str(script)]
    process = subprocess.run(
        command, cwd=directory, stdout=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS
    )
    return process.returncode == 0


def main(names: list[str]) -> int:
    paths = [Path(name).resolve() for name in names] or [
        path for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))
    ]
    failure_count = 0
    for path in paths:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            passed = run_example(path, Path(directory))
        failure_count += not passed
        seconds = time.monotonic() - start
        print(f"{'ok' if passed else 'FAILED':6} {seconds:4.0f} s  {path.name}", flush=True)
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
