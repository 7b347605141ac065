"""Torch's primitives, grouped by how they round. Anything unlisted rounds its result once."""

# They move, select or create values, and round nothing. Views are recognised by their schema.
EXACT = frozenset(
    """
    _conj_physical _local_scalar_dense _reshape_alias _to_copy _unsafe_view abs adaptive_max_pool2d
    adaptive_max_pool3d amax amin aminmax arange as_strided as_strided_scatter cat ceil clamp
    clamp_max clamp_min clone complex conj_physical constant_pad_nd copy copysign cummax cummin
    detach diag_embed diagonal_backward diagonal_scatter embedding empty empty_like empty_strided
    eye fill flip floor fmax fmin full full_like gather hardshrink hardshrink_backward hardtanh
    hardtanh_backward im2col index index_copy index_fill index_select kthvalue lift_fresh
    masked_fill masked_scatter masked_scatter_backward masked_select max max_pool2d_with_indices
    max_pool3d_with_indices maximum median min minimum mode nan_to_num nanmedian neg new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like relu repeat resize roll round
    scalar_tensor scatter select_backward select_scatter set sign slice_backward slice_scatter sort
    squeeze stack t take threshold threshold_backward topk transpose tril triu trunc unsafe_split
    unsafe_split_with_sizes unsqueeze where zero zeros zeros_like
    """.split()
)

# Sums of products of their arguments: run on magnitudes, they give each sum's absolute size.
SUMMING = frozenset(
    """
    _index_put_impl addbmm addmm addmv baddbmm bmm col2im convolution convolution_backward cumsum
    dot embedding_dense_backward index_add index_put mean mm mv nansum put scatter_add sum trace
    unfold_backward vdot
    """.split()
)

# Several steps in one primitive, with cancellation between them that its result does not show.
FUSED = frozenset(
    """
    _fused_rms_norm _fused_rms_norm_backward _log_softmax _log_softmax_backward_data
    _native_batch_norm_legit _native_batch_norm_legit_no_training _safe_softmax _softmax
    _softmax_backward_data _weight_norm_interface addcdiv addcmul addr binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits elu_backward gelu gelu_backward
    glu glu_backward hardswish_backward lerp linalg_cross log_sigmoid_backward logit logit_backward
    logsumexp mish_backward native_batch_norm native_batch_norm_backward native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward nll_loss2d_forward
    nll_loss_forward sigmoid_backward silu_backward softplus_backward tanh_backward
    """.split()
)
# They round to whole numbers.
STEPPING = frozenset(["ceil", "floor", "floor_divide", "round", "trunc"])
NORMS = frozenset(["_cdist_forward", "_pdist_forward", "dist", "linalg_vector_norm", "norm"])
CLAMPS = frozenset(["clamp", "clamp_max", "clamp_min", "hardtanh"])
# A plain number among their arguments is a bound at which the result changes its formula.
BOUNDED = CLAMPS | frozenset(
    "ge gt hardshrink huber_loss le lt smooth_l1_loss softplus softshrink threshold".split()
)
# They round nothing if their results are small whole numbers.
EXACT_ON_COUNTS = frozenset(["add", "cumsum", "mul", "rsub", "sub", "sum"])
# The sign or phase of each vector that they return is arbitrary. With each, the position of the
# result that has those vectors for columns, and of the one whose rows turn with them.
FREE_SIGNS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(["_linalg_eigh", "linalg_eig"], (1, None)),
    "_linalg_svd": (0, 2),
    "linalg_qr": (0, 1),
}
# They return the indices of some scores. With each, the position of its `dim`, and the default.
SELECTING: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(["argmax", "argmin"], (1, None)),
    **dict.fromkeys(["max", "median", "min", "sort"], (1, -1)),
    **dict.fromkeys(["kthvalue", "topk"], (2, -1)),
}
