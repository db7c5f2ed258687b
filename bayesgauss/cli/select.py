"""The ``select`` subcommand: forward selection of the features of a file."""

import shlex
from argparse import Namespace

import pandas as pd
import pyarrow as pa

import bayesgauss as bg
from bayesgauss.cli.commands import read_training_set, validate_outputs
from bayesgauss.io.atomic import open_atomic
from bayesgauss.io.writer import write_csv


def run_select(arguments: Namespace) -> None:
    validate_outputs([arguments.output], [arguments.data])
    X, y, groups, categorical = read_training_set(arguments)
    if arguments.n_features and arguments.n_features > X.shape[1]:
        raise ValueError(
            f"--n-features is {arguments.n_features}, but {arguments.data} has {X.shape[1]} "
            f"features. Pass at most {X.shape[1]}."
        )
    selector = bg.FeatureSelector(
        arguments.n_features or "auto",
        categorical_features=categorical,
        isolated_values=arguments.isolated_values or "missing",
    ).fit(X, y, groups)
    path = selector.path_.assign(selected=selector.path_.index <= selector.n_features_)
    if arguments.output:
        with open_atomic(arguments.output) as file:
            write_csv(file, [pa.Table.from_pandas(path.reset_index())])
    print(_format_path(path, is_grouped=groups is not None))


def _format_path(path: pd.DataFrame, is_grouped: bool) -> str:
    """Format the path for a terminal, with each standard error beside its score."""
    table = path[["feature"]].reset_index()
    for name in ("error", "log_loss"):
        table[name] = list(map("{:.3f} ({:.3f})".format, path[name], path[f"{name}_se"]))
    panel = path.loc[path["selected"], "feature"].tolist()
    scheme = "folds by group" if is_grouped else "folds"
    return (
        f"{table.to_string(index=False)}\n\n"
        f"Held out: {scheme}, each with its own selection. Standard errors are in brackets.\n"
        f"Selected {len(panel)}: {shlex.join(panel)}"
    )
