"""Reading and writing by key, index and mask.

Where a destination is named twice, the last writer in row-major order wins, on every device.
"""

from reference_impls.indexing import elements, masks, slices, subscripts
from reference_impls.indexing.elements import gather, scatter, scatter_
from reference_impls.indexing.masks import (
    masked_fill,
    masked_fill_,
    masked_scatter,
    masked_scatter_,
    masked_select,
)
from reference_impls.indexing.slices import (
    index_add,
    index_add_,
    index_copy,
    index_copy_,
    index_fill,
    index_fill_,
    index_select,
)
from reference_impls.indexing.subscripts import advanced_index_add, index, set_item

OPERATORS = [
    operator for module in (subscripts, slices, elements, masks) for operator in module.OPERATORS
]
__all__ = [
    "OPERATORS",
    "advanced_index_add",
    "gather",
    "index",
    "index_add",
    "index_add_",
    "index_copy",
    "index_copy_",
    "index_fill",
    "index_fill_",
    "index_select",
    "masked_fill",
    "masked_fill_",
    "masked_scatter",
    "masked_scatter_",
    "masked_select",
    "scatter",
    "scatter_",
    "set_item",
]
