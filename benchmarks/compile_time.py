"""Time the compilation of a gradient under the nvfp4 recipe, on the kernels and portably.

    python benchmarks/compile_time.py

A time covers tracing, lowering and compiling. The backends take turns in every round, and a ratio
is the median of the ratios within rounds.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

import jax_mx as mx

WIDTH, HEAD_SIZE = 256, 64
MLP = {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
BLOCK = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), **MLP}
# The weights of a layer, the number of layers, and the shape of an Auto mesh.
MODELS = {
    "one MLP layer": (MLP, 1, None),
    "four MLP layers": (MLP, 4, None),
    "two transformer layers, 4 x 2 Auto mesh": (BLOCK, 2, (4, 2)),
}


def loss(layers, x, key):
    def dense(x, name, depth):
        own = jax.random.fold_in(key, len(BLOCK) * depth + list(BLOCK).index(name))
        return mx.einsum("btk,kn->btn", x, layers[depth][name], recipe=mx.recipes.nvfp4, key=own)

    for depth, layer in enumerate(layers):
        if "qkv" in layer:
            heads = dense(x, "qkv", depth).reshape(*x.shape[:2], -1, HEAD_SIZE)
            attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
            x += dense(attended.reshape(x.shape), "out", depth)
        x += dense(jax.nn.gelu(dense(x, "up", depth)), "down", depth)
    return jnp.mean(x**2)


def measure(backend, shapes, depth, mesh_shape):
    """The seconds that it takes, and the lines of optimized HLO."""
    mesh = mesh_shape and jax.make_mesh(mesh_shape, ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)

    def array(shape, *spec):
        sharding = mesh and jax.NamedSharding(mesh, jax.P(*spec))
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)

    layers = [{name: array(shape, "a", "b") for name, shape in shapes.items()}] * depth
    jax.clear_caches()
    key, start = jax.random.key(0), time.perf_counter()
    with mx.use_backend(backend):
        gradient = jax.jit(jax.grad(loss))
        compiled = gradient.lower(layers, array((8, 64, WIDTH), "a"), key).compile()
    return time.perf_counter() - start, compiled.as_text().count("\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_num_cpu_devices", 8)
    print("| Gradient of | Kernels, s | Portable, s | Ratio | Portable HLO, lines |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, model in MODELS.items():
        runs = np.array([[measure(b, *model) for b in ("auto", "portable")] for _ in range(rounds)])
        (kernels, _), (portable, lines) = np.median(runs, axis=0)
        ratio = np.median(runs[:, 1, 0] / runs[:, 0, 0])
        print(f"| {name} | {kernels:.1f} | {portable:.1f} | {ratio:.1f} | {lines:,.0f} |")


if __name__ == "__main__":
    main()
