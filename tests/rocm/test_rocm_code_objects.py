"""The compiled code objects: their instructions and the resources that they use."""

import dataclasses
import itertools
import re
import runpy
import sys
from pathlib import Path

import jax
import modelled
import pytest
from code_objects import FNUZ, array, compiled, operand

import jax_mx as mx
from jax_mx.lowering_rules.rocm import resources

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("arch", "left", "right", "instruction"),
    [
        ("gfx950", mx.mxfp4, mx.mxfp4, r"v_mfma_scale_f32_16x16x128_f8f6f4.*cbsz:4 blgp:4"),
        ("gfx950", mx.mxfp8_e5m2, mx.mxfp6_e2m3, r"v_mfma_scale_f32.*cbsz:2 blgp:1"),
        ("gfx950", None, mx.mxfp4, "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", mx.nvfp4, mx.nvfp4, "v_mfma_f32_16x16x32_bf16"),
        ("gfx1250", mx.mxfp8, mx.mxfp6_e3m2, "v_wmma_scale_f32_16x16x128_f8f6f4"),
        ("gfx1250", mx.mxfp8, mx.nvfp4, r"v_wmma_scale16_f32_16x16x128_f8f6f4.*FMT_E4M3"),
        ("gfx1250", mx.mxfp4, mx.mxfp4, "v_wmma_scale_f32_32x16x128_f4"),
        pytest.param(
            "gfx1250", mx.nvfp4, mx.nvfp4, "v_wmma_scale16_f32_32x16x128_f4", marks=pytest.mark.slow
        ),
        ("gfx942", FNUZ, mx.Format("e5m2fnuz"), "v_mfma_f32_16x16x32_bf8_fp8"),
        ("gfx942", None, mx.mxfp4, "v_mfma_f32_16x16x16_bf16"),
    ],
    ids=str,
)
def test_matmul_overlaps_loads_with_matrix_instructions(arch, left, right, instruction):
    binary, text = compiled(arch, lambda a, b: a @ b.T, operand(left), operand(right))
    assert re.search(instruction, text)
    loop = resources.main_loop(binary)
    kinds = {"L": "global_load|buffer_load", "M": "v_mfma|v_wmma"}
    order = "".join(kind for line in loop for kind in kinds if re.match(kinds[kind], line))
    assert re.fullmatch("M*(L{1,4}M+)+", order), order
    assert sum(bool(re.match("s_barrier($|_wait)", line)) for line in loop) == 1


@pytest.mark.parametrize(
    ("arch", "copy", "wait"),
    [
        ("gfx950", r"buffer_load_dwordx4 .* lds", r"s_waitcnt vmcnt\(0\)"),
        ("gfx1250", "global_load_async_to_lds_b128", "s_wait_asynccnt 0x0"),
    ],
)
def test_copies_go_straight_to_lds_and_are_awaited_once(arch, copy, wait):
    binary, _ = compiled(arch, lambda a, b: a @ b.T, operand(mx.mxfp4), operand(mx.mxfp4))
    kinds = {"C": copy, "W": wait, "B": "s_barrier($|_signal)", "A": "v_accvgpr"}
    loop = resources.main_loop(binary)
    order = "".join(kind for line in loop for kind in kinds if re.match(kinds[kind], line))
    assert re.fullmatch("C{16,}WB", order), order


@pytest.mark.parametrize("arch", modelled.ARCHS)
@pytest.mark.parametrize("rows", [64, 256, 1024])
def test_tiles_fill_the_compute_units(arch, rows):
    binary, _ = compiled(arch, lambda a, b: a @ b.T, operand(mx.mxfp4, rows), operand(mx.mxfp4))
    assert binary.program.workgroups == 256


def test_a_tile_that_spills_gives_way_to_a_smaller_one(monkeypatch):
    def spilling(binary, real=resources.resources):
        return dataclasses.replace(real(binary), scratch_bytes="tile256x256" in binary.program.name)

    monkeypatch.setattr(resources, "resources", spilling)
    (binary,) = modelled.lower("gfx950", lambda q: q @ q.T, operand(mx.mxfp4))[1]
    assert "tile" in binary.program.name and "tile256x256" not in binary.program.name


def run_script(path, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [path, *arguments])
    runpy.run_path(str(ROOT / path), run_name="__main__")
    return capsys.readouterr().out


def test_the_example_prints_mlir_and_instructions(monkeypatch, capsys):
    output = run_script("examples/rocm_matmul.py", monkeypatch, capsys)
    assert output.index("amdgpu.scaled_mfma") < output.index("v_mfma_scale_f32_16x16x128_f8f6f4")


def test_the_benchmark_reports_a_loop(gpu, monkeypatch, capsys):
    monkeypatch.setattr(modelled, "Gpu", lambda folder: gpu)
    options = ("--arch", "gfx950", "--only", "mxfp4 x mxfp4, M = 1024")
    output = run_script("benchmarks/rocm_resources.py", monkeypatch, capsys, *options)
    header, _, row = ([x.strip() for x in line.split("|")] for line in output.splitlines())
    row = dict(zip(header, row, strict=True))
    assert (row["workgroups"], row["scratch"], row["conflicts"]) == ("256", "0", "0")
    assert 0 < float(row["MFMA share"].rstrip("%")) <= 100 and float(row["other/MFMA"]) > 0


QUICK_AWKWARD = {("gfx950", 1), ("gfx1250", 0)}


@pytest.mark.parametrize(
    ("arch", "index"),
    [
        pytest.param(*case, marks=() if case in QUICK_AWKWARD else pytest.mark.slow)
        for case in itertools.product(modelled.ARCHS, range(3))
    ],
)
def test_awkward_shapes_use_no_scratch(arch, index):
    element = "e4m3fnuz" if arch == "gfx942" else "e3m2"

    def packed(format, *shape):
        return jax.eval_shape(lambda x: mx.quantize(x, format), array(shape=shape))

    calls = (
        (lambda q: q @ q.mT, packed(mx.nvfp4, 3, 999, 5001)),
        (lambda q: q @ q.mT, packed(mx.mxfp4, 3, 999, 5001)),
        (lambda q: q @ q.mT, packed(mx.Format(element, 8), 3, 999, 5001)),
    )
    (binary,) = modelled.lower(arch, *calls[index])[1]
    assert resources.resources(binary).scratch_bytes == 0, binary.program.name
