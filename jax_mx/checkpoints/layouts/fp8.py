"""DeepSeek's FP8, which Qwen, GLM and others publish too: a `weight_scale_inv` that multiplies."""

from __future__ import annotations

import dataclasses

from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base, calibration, fp8_scales, linear, scaled
from jax_mx.checkpoints.model import Checkpoint, Stored

_NAME = "fp8"


def _claims(stored: Stored) -> bool:
    return any(x.endswith(("_scale_inv", ".scale")) for x in scaled.narrow(stored).values())


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    calibration.add_dense(checkpoint, out, "{}_scale")
    for name, q in checkpoint.packed.items():
        turned = linear.has_inputs_first(name, q)
        q = dataclasses.replace(q, axis=-1) if turned else q
        if not fp8_scales.is_writable(q):
            cause = f"is {q.format} along axis {q.axis}, but {_NAME} holds E4M3 with f32 scales."
            raise problem(out.where, name, cause + " The jax-mx layout holds any MXArray.")
        if not linear.is_stack(name, q.shape):
            linear.require_matrix(out, _NAME, name, q)
        _, data, scales = fp8_scales.encode(out.where, name, q, ["block"])
        out.add(name, data.mT if turned else data)
        out.add(name + "_scale_inv", scales.mT if turned else scales)
    out.quantization.update(
        fmt="e4m3",
        activation_scheme="dynamic",
        weight_block_size=[fp8_scales.TILE] * 2,
        modules_to_not_convert=linear.unquantized_modules(checkpoint),
    )
    if any(how and how.format.scale == "e8m0" for how in checkpoint.activations.values()):
        out.quantization["scale_fmt"] = "ue8m0"


LAYOUT = base.Layout(
    _NAME,
    _claims,
    lambda stored: scaled.read(stored, _NAME),
    _write,
    (_NAME, "fbgemm_fp8", "mxfp8"),
    takes=linear.takes,
)
