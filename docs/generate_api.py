"""Write api.md from the docstrings of the public names. With --check, fail if it is out of date."""

import argparse
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import bayesgauss as bg

PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Generated from the docstrings by `python docs/generate_api.py`. Shapes use N rows, D features, K
classes and M components. Every classifier also has scikit-learn's `score`, `get_params`,
`set_params`, `fit_transform` and `set_output`.
"""
CLASSIFIER_NAMES = [name for name in bg.__all__ if name.endswith("Classifier")]


def format_docstring(documented: object) -> str:
    """Convert the NumPy docstring style to Markdown."""
    sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(documented) or "", flags=re.M)
    parts = [sections[0].strip()]
    for title, body in zip(sections[1::2], sections[2::2], strict=True):
        if title == "Examples":
            body = f"```pycon\n{body.strip()}\n```"
        else:
            body = re.sub(r"^(?![ -])(.+?)(?: : (.*))?$", format_entry, body.strip(), flags=re.M)
            body = re.sub(r"^    ", "  ", body, flags=re.M)
        parts.append(f"**{title}**\n\n{body}")
    return re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(parts))


def format_entry(match: re.Match) -> str:
    name, description = match.groups()
    return f"- `{name}`: {description}." if description else f"- {name}"


def format_signature(name: str, function) -> str:
    if isinstance(function, property):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def describe_name(name: str, documented: object, note: str = "") -> str:
    is_opaque = inspect.isclass(documented) and not inspect.isfunction(documented.__init__)
    signature = name if is_opaque else format_signature(name, documented)
    return f"### {name}\n\n    {signature}\n\n{note}{format_docstring(documented)}\n"


def describe_members() -> Iterator[str]:
    """Describe each method and attribute once, naming the classifiers if only some have it."""
    members: dict[str, tuple[object, list[str]]] = {}
    for owner in CLASSIFIER_NAMES:
        for base in getattr(bg, owner).__mro__:
            for name, member in vars(base).items():
                is_own = base.__module__.startswith("bayesgauss") and not name.startswith("_")
                if is_own and (inspect.isfunction(member) or isinstance(member, property)):
                    members.setdefault(name, (member, []))[1].append(owner)
    for name, (member, owners) in sorted(members.items(), key=lambda item: item[0].endswith("_")):
        if name != "read_settings" and not re.fullmatch(r"set_\w+_request", name):
            names = ", ".join(f"`{owner}`" for owner in dict.fromkeys(owners))
            is_shared = set(owners) == set(CLASSIFIER_NAMES)
            yield describe_name(name, member, "" if is_shared else f"Only on {names}.\n\n")


def generate_reference() -> Iterator[str]:
    yield INTRODUCTION
    yield "## Classifiers\n"
    yield from (describe_name(name, getattr(bg, name)) for name in CLASSIFIER_NAMES)
    yield "## Methods and attributes of the classifiers\n"
    yield from describe_members()
    for module in (bg, bg.plot, bg.inference, bg.distributed, bg.reference):
        yield f"## {module.__name__}\n"
        for name in module.__all__:
            if name not in CLASSIFIER_NAMES and not inspect.ismodule(getattr(module, name)):
                yield describe_name(name, getattr(module, name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    reference = "\n".join(generate_reference())
    if not parser.parse_args().check:
        PATH.write_text(reference, "utf-8")
    elif PATH.read_text("utf-8") != reference:
        sys.exit(f"{PATH.name} is out of date. Run: python docs/generate_api.py")


if __name__ == "__main__":
    main()
