"""The array types, and the operations that both backends provide."""

from __future__ import annotations

from typing import Any

Array = Any  # jaxtyping then accepts whatever has a shape and a dtype, without importing JAX
