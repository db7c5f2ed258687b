"""Run by test_functional.py, because JAX fixes its devices when a process starts."""

from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from oracles import assert_same, ml_log_joint, normalize, simulate_gaussian_data

import bayesgauss as bg


@partial(jax.jit, static_argnums=2, compiler_options={"xla_backend_optimization_level": 0})
def fit_and_predict(X, y, covariance_type):
    return bg.predict_proba(bg.ml_discriminant(bg.class_statistics(X, y, 3, covariance_type)), X)


X, y = simulate_gaussian_data()
for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,))
    sharded = jax.device_put((X, y), NamedSharding(mesh, PartitionSpec("rows")))
    for covariance_type in ("full", "tied", "diag", "spherical"):
        proba = fit_and_predict(*sharded, covariance_type)
        assert [shard.data.shape for shard in proba.addressable_shards] == [(45, 3)] * 2
        assert_same(np.asarray(proba), normalize(ml_log_joint(X, y, X, covariance_type)), 1e-10)
        print(axis_type, covariance_type, "agrees")
