"""How each primitive becomes code. Importing this package registers every lowering."""

from jax_mx.lowering_rules import cpu, dispatch, portable, rocm, vendor

# By platform, the candidates in the order in which they are asked. None is every other platform.
_EVERYWHERE = (vendor.PRODUCTS, portable.LOOPS)
dispatch.install(
    portable.LOWERINGS,
    {
        None: _EVERYWHERE,
        "cpu": (*_EVERYWHERE, cpu.KERNELS),
        "rocm": (*_EVERYWHERE, rocm.REDUCTIONS, rocm.KERNELS),
    },
)
