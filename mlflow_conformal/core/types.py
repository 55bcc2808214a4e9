"""Names for the kinds of value that pass between modules."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]
# One value a row, or one for all rows.
Numbers: TypeAlias = Array | float
Codes: TypeAlias = Array | int
Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | np.random.SeedSequence | None

# A column's label, or its position in an array.
ColumnName: TypeAlias = Hashable
# One value a row, or the name of the column that has them.
PerRow: TypeAlias = ArrayLike | None
# The user's own rows: a frame of any library, an array, a sparse matrix, a list or a dict.
TableLike: TypeAlias = Any
# The user's own model, transformer or function.
Estimator: TypeAlias = Any
