"""Check an installed bayesgauss: its files, its command, and a posterior's netCDF round trip.

Run it in an empty directory outside the checkout, with the environment's Python.
"""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import arviz as az
import pandas as pd
import xarray as xr
from sklearn.datasets import load_iris

import bayesgauss as bg


def check_package_files() -> None:
    package = files("bayesgauss")
    assert str(package).startswith(sys.prefix), f"imported from {package}"
    assert package.joinpath("py.typed").is_file()


def check_command(X: pd.DataFrame, y: pd.Series) -> None:
    X.assign(species=y).to_csv("iris.csv", index=False)
    for arguments in (
        "fit iris.csv --label species --output iris.model",
        "predict iris.model iris.csv --output predictions.csv",
    ):
        command = [Path(sys.executable).with_name("bayesgauss"), *arguments.split()]
        subprocess.run(command, check=True)
    assert len(pd.read_csv("predictions.csv")) == len(X)


def check_netcdf_round_trip(X: pd.DataFrame, y: pd.Series) -> None:
    posterior = bg.BayesianGaussianClassifier().fit(X, y).sample_posterior(X, y, random_state=0)
    posterior.to_netcdf("posterior.nc")
    loaded = az.from_netcdf("posterior.nc")
    xr.testing.assert_equal(loaded, posterior)
    xr.testing.assert_allclose(bg.uncertainty(loaded, X[:3]), bg.uncertainty(posterior, X[:3]))


if __name__ == "__main__":
    iris = load_iris(as_frame=True)
    species = pd.Series(iris.target_names[iris.target])
    check_package_files()
    check_command(iris.data, species)
    check_netcdf_round_trip(iris.data, species)
    print(f"The installation works on Python {sys.version.split()[0]}.")
