"""The command's options. Only the standard library is imported, so that --help is quick."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
_SINGLE_GAUSSIAN_METHODS = ("ml", "mode", "predictive", "calibrated")
# The option that sets each parameter of a classifier, and the methods that have the parameter.
MODEL_OPTIONS = {
    "covariance_type": ("--covariance-type", _SINGLE_GAUSSIAN_METHODS),
    "n_components": ("--components", ("mixture",)),
    "tail_df": ("--tail-df", ("mixture",)),
    "feature_transform": ("--feature-transform", ("mixture",)),
    "isolated_values": ("--isolated-values", (*_SINGLE_GAUSSIAN_METHODS, "mixture", "auto")),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"bayesgauss: error: {message}. See '{self.prog} --help'.\n")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="bayesgauss",
        description="Gaussian classifiers, maximum likelihood and Bayesian, on tabular data.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('bayesgauss')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, summary: str, output_help: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.add_argument(
            "-o", "--output", type=Path, metavar="FILE", required=name == "fit", help=output_help
        )
        _add_data_arguments(command, name)
        return command

    summary = "score each classifier and covariance type on a labeled file"
    compare = add_command("compare", summary, "also save the table as CSV")
    validation = compare.add_mutually_exclusive_group()
    validation.add_argument(
        "--test", type=Path, metavar="FILE", help="score on this file, not by leave-one-out"
    )
    validation.add_argument(
        "--cv",
        type=partial(_parse_integer, minimum=2),
        metavar="FOLDS",
        help="score by cross-validation, not by leave-one-out",
    )
    compare.add_argument("--test-sheet", metavar="NAME", help="of --test (default: --sheet)")
    compare.add_argument(
        "--covariance-type",
        action="append",
        choices=COVARIANCE_TYPES,
        help="compare only this type; may be repeated (default: all)",
    )
    compare.add_argument(
        "--auto", action="store_true", help="add the stack of 'fit --method auto', refitted by fold"
    )
    compare.add_argument(
        "--plot", type=_parse_image_path, metavar="FILE", help="draw it as .png, .pdf or .svg"
    )

    summary = "fit a classifier to a labeled file and save it"
    _add_model_arguments(add_command("fit", summary, "the model file"))

    summary = "describe a saved classifier, or one fitted to a labeled file"
    _add_model_arguments(add_command("summary", summary, "write text, or HTML if it ends in .html"))

    summary = "select a small panel of features, and score each step on held-out rows"
    add_command("select", summary, "also save the path as CSV").add_argument(
        "--n-features",
        type=partial(_parse_integer, minimum=1),
        metavar="COUNT",
        help="the size of the panel (default: the smallest within one standard error of the best)",
    )

    summary = "write each row's label and class probabilities as CSV"
    predict = add_command("predict", summary, "default: standard output")
    add_level = partial(predict.add_argument, type=_parse_level, metavar="LEVEL")
    add_level("--set", help="add conformal prediction sets with this coverage, such as 0.9")
    add_level(
        "--interval",
        help="add intervals of the probabilities at this level: credible intervals, or bootstrap "
        "confidence intervals for maximum likelihood",
    )
    predict.add_argument(
        "--explain",
        type=partial(_parse_integer, minimum=1),
        metavar="COUNT",
        help="add this many features with the largest Shapley contributions to the predicted class",
    )
    predict.add_argument(
        "--groups", metavar="COLUMN", help="write one row for each value, such as a subject's id"
    )

    arguments = parser.parse_args(argv)
    _validate_combination(commands.choices[arguments.command], arguments)
    return arguments


def _validate_combination(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if arguments.command == "predict":
        for name in ("set", "interval", "explain"):
            if arguments.groups is not None and getattr(arguments, name):
                parser.error(f"--{name} applies to single rows, and not with --groups")
    if arguments.command in ("predict", "select"):
        return
    if arguments.command == "compare":
        if arguments.test_sheet and not arguments.test:
            parser.error("--test-sheet applies only with --test")
    elif arguments.label is None:
        for name in ("method", "groups", "features", "categorical", "ignore", *MODEL_OPTIONS):
            if getattr(arguments, name) != parser.get_default(name):
                parser.error("the options of a fit need a data file and --label")
    else:
        for name, (option, methods) in MODEL_OPTIONS.items():
            if getattr(arguments, name) is not None and arguments.method not in methods:
                parser.error(f"{option} applies only to --method {', '.join(methods)}")


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the classifier")
    group.add_argument(
        "--method",
        choices=(*_SINGLE_GAUSSIAN_METHODS, "mixture", "auto"),
        default="predictive",
        type=str.lower,
        help="maximum likelihood, the posterior mode, the posterior predictive (default), the "
        "predictive with a fitted temperature, a mixture in each class, or a stack of models",
    )
    group.add_argument("--covariance-type", choices=COVARIANCE_TYPES, help="default: full")
    group.add_argument(
        "--components",
        dest="n_components",
        type=partial(_parse_integer, minimum=1),
        metavar="COUNT",
        help="of a mixture, in each class (default: 2)",
    )
    group.add_argument(
        "--tail-df",
        type=float,
        metavar="DF",
        help="Student-t degrees of freedom of a mixture's components (default: Gaussian)",
    )
    group.add_argument(
        "--feature-transform", choices=("asinh",), help="of a mixture's skewed features"
    )


def _add_data_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    is_training = command != "predict"
    if not is_training:
        parser.add_argument("model", type=Path, metavar="MODEL", help="a saved classifier")
    data_help = "a CSV, Parquet, Excel or ARFF file"
    if command == "summary":
        data_help = "a saved classifier or, with --label, a data file"
    parser.add_argument("data", type=Path, metavar="DATA", help=data_help)
    group = parser.add_argument_group("reading DATA")
    add_column = partial(group.add_argument, action="append", default=[], metavar="COLUMN")
    if is_training:
        group.add_argument(
            "--label", metavar="COLUMN", required=command != "summary", help="the class column"
        )
        group.add_argument(
            "--distinct-labels",
            action="store_true",
            help="take every spelling of a label as a class, including A and a, 1 and 1.0, and NA",
        )
        group.add_argument(
            "--drop-unlabeled", action="store_true", help="skip rows whose label is empty or NA"
        )
        group.add_argument(
            "--isolated-values",
            choices=("missing", "keep"),
            help="what a value far from all others of its column is (default: missing)",
        )
        group.add_argument(
            "--groups", metavar="COLUMN", help="rows with the same value are held out together"
        )
        add_list = partial(add_column, action="extend", nargs="+")
        add_list("--features", help="the features (default: all but the label, --id and --ignore)")
        add_list("--categorical", help="columns that are categorical although they contain numbers")
    add_column("--id", help="row names: not a feature, but predict copies them; may be repeated")
    add_column("--ignore", help="a column to leave out; may be repeated")
    group.add_argument(
        "--no-header", dest="has_header", action="store_false", help="number the columns from 1"
    )
    group.add_argument("--sheet", metavar="NAME", help="the sheet of an Excel file")
    group.add_argument(
        "--decimal",
        choices=("point", "comma"),
        help="the decimal mark; the other one may then separate thousands (default: detected)",
    )
    group.add_argument(
        "--encoding", type=_parse_encoding, default="utf-8", help="of a text file (default: utf-8)"
    )


def _parse_image_path(name: str) -> Path:
    if Path(name).suffix.lower() not in (".png", ".pdf", ".svg"):
        raise argparse.ArgumentTypeError(f"{name!r} must end in .png, .pdf or .svg")
    return Path(name)


def _parse_integer(text: str, minimum: int) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"{text!r} must be an integer, {minimum} or more")
    return int(text)


def _parse_level(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} must be between 0 and 1, such as 0.9")


def _parse_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is unknown; try cp1252 or utf-16") from None
    return name
